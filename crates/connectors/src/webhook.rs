//! Posts a JSON notice to the operator's webhook. The address is a secret, so no message repeats it.

use std::time::Duration;

use secrecy::{ExposeSecret, SecretString};

use crate::{Error, client, number, root_cause};

/// `id` stays the same when a notice is sent again, so the receiver can drop repeats.
pub async fn send(url: &SecretString, id: &str, body: &str) -> Result<(), Error> {
    let request = client(reqwest::redirect::Policy::none())?.post(url.expose_secret());
    let request = request.header("content-type", "application/json").header("webhook-id", id).body(body.to_owned());
    let unreachable =
        |error| Error::Passing { cause: format!("the webhook cannot be reached: {}", root_cause(&error)), pause: None };
    let response = request.send().await.map_err(unreachable)?;
    let cause = format!("the webhook answered {}", response.status());
    match response.status().as_u16() {
        200..300 => Ok(()),
        410 => Err(Error::Lasting(cause)),
        _ => Err(Error::Passing { cause, pause: number(response.headers(), "retry-after").map(Duration::from_secs) }),
    }
}
