//! Follows a project on GitHub. Everything is read anew each time and is safe to repeat, so a webhook is only a hint to
//! look now, and one that is lost, late or doubled changes nothing. Only people with write permission are listened to.

mod issues;
mod pulls;
mod repair;

use std::sync::Arc;

use nachtwerk_connectors::Error as Failure;
use nachtwerk_connectors::channel::Message;
use nachtwerk_connectors::github::{GitHub, is_signed};
use nachtwerk_store::Pause;
use nachtwerk_workspace::Site;

pub(crate) use issues::{QUESTION, is_open_to_reply};
pub(crate) use repair::Repair;

use crate::config::Project;
use crate::{Error, Factory, Result};

/// One look at one project.
struct Look<'a> {
    factory: &'a Factory,
    project: &'a Arc<Project>,
    github: Arc<GitHub>,
    site: &'a Arc<Site>,
    is_tick: bool,
}

/// Lets one issue or pull request fail without the others. A rate limit stops them all.
#[derive(Default)]
struct Errors(Option<Error>);

impl Errors {
    fn keep(&mut self, result: Result<()>) -> Result<()> {
        match result {
            Err(error) if error.pause().is_some() => return Err(error),
            // Another daemon was quicker.
            Ok(()) | Err(Error::Illegal { .. } | Error::Store(nachtwerk_store::Error::Conflict)) => {}
            Err(error) => drop(self.0.get_or_insert(error)),
        }
        Ok(())
    }
}

impl Factory {
    pub(crate) async fn follow_github(&self, project: &Arc<Project>, site: &Arc<Site>, is_tick: bool) -> Result<()> {
        let Some(github) = project.github()? else { return Ok(()) };
        let (look, mut errors) = (Look { factory: self, project, github, site, is_tick }, Errors::default());
        let all = async {
            let own = look.follow_pulls(&mut errors).await;
            errors.keep(own)?;
            let issues = look.follow_issues(&mut errors).await;
            errors.keep(issues)?;
            let others = look.fire_on_pulls(&mut errors).await;
            errors.keep(others)
        };
        self.within_rate_limit(project, all).await?;
        look.github.end_look();
        // A token that has expired would otherwise look like a quiet night.
        if let Some(Error::Service(Failure::Lasting(cause))) = &errors.0 {
            let (id, subject) = (
                format!("github-{}-{}", project.name, self.store.now().await? / 86_400_000),
                format!("{} cannot be followed on GitHub", project.name),
            );
            let message = Message { kind: "alarm".into(), text: cause.clone(), id, subject, ..Message::default() };
            self.post(self.audience(None).tell(&message, ""), project.simulated).await?;
        }
        errors.0.map_or(Ok(()), Err)
    }

    /// Does `work` unless GitHub has told any worker to wait, and tells them all if it does now.
    pub(crate) async fn within_rate_limit<T>(
        &self,
        project: &Project,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let (scope, now) = (project.github.account(), self.store.now().await?);
        if let Some(Pause { cause, ends_at, .. }) = self.store.pauses().await?.into_iter().find(|it| it.scope == scope)
        {
            let pause = ends_at.map(|end| std::time::Duration::from_millis(end.abs_diff(now)));
            return Err(Failure::Passing { cause, pause }.into());
        }
        let result = work.await;
        if let Err(error) = &result
            && let Some(pause) = error.pause()
        {
            let ends_at = Some(self.store.now().await? + pause.as_millis().min(3_600_000) as i64);
            self.store.pause(&Pause { scope, cause: error.to_string(), ends_at, asked_by: None }).await?;
        }
        result
    }

    /// Takes GitHub's webhook. False unless the project has a secret and that has signed `body`.
    pub fn wake(&self, project: &str, signature: &str, body: &[u8]) -> bool {
        let secret = self.project(project).ok().and_then(|it| it.github.webhook_secret.as_ref()?.read("").ok());
        let is_genuine = secret.is_some_and(|secret| is_signed(signature, &secret, body));
        self.woken.lock().expect("no holder panics").extend(is_genuine.then(|| project.to_owned()));
        is_genuine
    }
}
