//! A daemon, and a caller of its API.

use reqwest::{Method, RequestBuilder, Response};
use serde_json::Value;

use crate::world::{Background, World};

#[derive(Clone)]
pub struct Client {
    pub url: String,
    pub token: String,
}

/// Starts a daemon. The client has the operator's token `ops`.
pub fn serve(world: &World) -> (Background, Client) {
    let mut daemon = world.start("daemon");
    let url = daemon.link().split("/signin").next().unwrap().to_owned();
    (daemon, Client { url, token: String::new() }.with_token(world, "ops"))
}

pub fn http() -> reqwest::Client {
    reqwest::Client::builder().no_proxy().redirect(reqwest::redirect::Policy::none()).build().unwrap()
}

impl Client {
    pub fn with_token(&self, world: &World, arguments: &str) -> Self {
        Self { url: self.url.clone(), token: world.ok(&format!("token create {arguments}")).out.trim().to_owned() }
    }

    pub fn anonymous(&self, method: Method, path: &str) -> RequestBuilder {
        http().request(method, format!("{}{path}", self.url))
    }

    pub async fn page(&self, path: &str) -> (u16, String) {
        let response = self.anonymous(Method::GET, path).bearer_auth(&self.token).send().await.unwrap();
        (response.status().as_u16(), response.text().await.unwrap())
    }

    pub async fn get(&self, path: &str) -> Value {
        let (status, text) = self.page(&format!("/api/v1{path}")).await;
        assert_eq!(status, 200, "{text}");
        serde_json::from_str(&text).unwrap()
    }

    pub async fn send(&self, path: &str, body: Value) -> (u16, Value) {
        let request = self.anonymous(Method::POST, &format!("/api/v1{path}")).bearer_auth(&self.token);
        let response = request.json(&body).send().await.unwrap();
        (response.status().as_u16(), response.json().await.unwrap())
    }

    pub async fn post(&self, path: &str, body: Value) -> Value {
        let (status, reply) = self.send(path, body).await;
        assert_eq!(status, 200, "{reply}");
        reply
    }

    pub async fn events(&self, after: Option<&str>) -> Events {
        let request = self.anonymous(Method::GET, "/api/v1/events").bearer_auth(&self.token);
        let request = after.into_iter().fold(request, |request, id| request.header("last-event-id", id));
        Events { response: request.send().await.unwrap(), unread: String::new() }
    }
}

pub struct Events {
    response: Response,
    unread: String,
}

impl Events {
    /// The next event's id and data, or None once the stream has ended.
    pub async fn next(&mut self) -> Option<(String, Value)> {
        loop {
            let Some((event, rest)) = self.unread.split_once("\n\n") else {
                self.unread += str::from_utf8(&self.response.chunk().await.ok()??).unwrap();
                continue;
            };
            let field = |name| event.lines().find_map(|line| line.strip_prefix(name));
            let found = field("id: ").zip(field("data: ")).map(|(id, data)| (id.to_owned(), data.parse().unwrap()));
            self.unread = rest.to_owned();
            if found.is_some() {
                return found;
            }
        }
    }
}
