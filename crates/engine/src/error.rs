//! What can go wrong in an operation, and whether the caller's input is to blame.

use std::ops::Range;
use std::path::Path;

use annotate_snippets::{AnnotationKind, Level, Renderer, Snippet};
use nachtwerk_connectors::Error as Failure;
use nachtwerk_core::graph::Fault;
use nachtwerk_core::run::{Halt, Illegal};
use nachtwerk_core::text::printable;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Something that the user wrote or asked for. The text names the place and the fix.
    #[error("{0}")]
    Input(String),
    #[error("{0}")]
    Missing(String),
    #[error("{0}")]
    Forbidden(String),
    #[error("{}", render_faults(file, text, faults))]
    Graph { file: String, text: String, faults: Vec<Fault> },
    #[error("that is not possible for `{feature}`: {source}; see `nachtwerk show {feature}`")]
    Illegal { feature: String, source: Illegal },
    #[error(transparent)]
    Service(#[from] Failure),
    #[error(transparent)]
    Store(#[from] nachtwerk_store::Error),
    #[error(transparent)]
    Workspace(#[from] nachtwerk_workspace::Error),
}

pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    pub fn is_bad_input(&self) -> bool {
        use {nachtwerk_store::Error as Store, nachtwerk_workspace::Error as Workspace};
        match self {
            Self::Input(_) | Self::Missing(_) | Self::Forbidden(_) | Self::Graph { .. } | Self::Illegal { .. } => true,
            Self::Service(failure) => matches!(failure, Failure::Lasting(_)),
            Self::Store(error) => matches!(error, Store::Open { .. } | Store::Migrate { .. }),
            Self::Workspace(error) => {
                matches!(error, Workspace::Git { .. } | Workspace::NoBase { .. } | Workspace::Toolchain { .. })
            }
        }
    }

    pub fn is_conflict(&self) -> bool {
        matches!(self, Self::Store(nachtwerk_store::Error::Conflict))
    }

    /// How long a service has asked us to stay away.
    pub(crate) fn pause(&self) -> Option<std::time::Duration> {
        if let Self::Service(Failure::Passing { pause, .. }) = self { *pause } else { None }
    }

    pub(crate) fn lasting(self) -> Self {
        Failure::Lasting(self.to_string()).into()
    }

    /// A mistake in a configuration file. The line is named but not quoted, as it may hold a secret.
    pub(crate) fn at(path: &Path, text: &str, span: Range<usize>, message: impl std::fmt::Display) -> Self {
        let line = text.bytes().take(span.start).filter(|&byte| byte == b'\n').count() + 1;
        Self::Input(format!("{}:{line}: {message}", path.display()))
    }
}

impl From<Error> for Halt {
    fn from(error: Error) -> Self {
        match error {
            Error::Workspace(error) => error.into(),
            Error::Store(nachtwerk_store::Error::Query(_)) => Halt::fault(error),
            Error::Service(Failure::Passing { cause, pause }) => {
                Halt::Fault { cause, wait: pause.unwrap_or_default().as_secs_f32().ceil() as u64 }
            }
            _ => Halt::environment(error),
        }
    }
}

fn render_faults(file: &str, text: &str, faults: &[Fault]) -> String {
    let starts: Vec<_> = std::iter::once(0).chain(text.match_indices('\n').map(|(at, _)| at + 1)).collect();
    let mut report = format!("{file} has {} fault{}", faults.len(), if faults.len() == 1 { "" } else { "s" });
    for fault in faults {
        // Only the fault's own line is handed over, so that many faults in a long file stay quick.
        let line = starts.partition_point(|&start| start <= fault.at.start);
        let (start, end) = (starts[line - 1], starts.get(line).copied().unwrap_or(text.len()));
        let mark = AnnotationKind::Primary.span(fault.at.start - start..fault.at.end.min(end) - start);
        let snippet = Snippet::source(&text[start..end]).line_start(line).path(file).annotation(mark);
        let title = Level::ERROR.with_name(format!("proof {}", fault.proof)).primary_title(printable(&fault.message));
        let group = title.element(snippet).element(Level::HELP.with_name("fix").message(printable(&fault.fix)));
        report += &format!("\n\n{}", Renderer::plain().render(&[group]));
    }
    report
}
