//! A receiver that keeps every JSON body posted to it.

use std::io;

use axum::extract::State;
use axum::routing::post;
use axum::{Json, Router};
use serde_json::Value;

use crate::{Failure, Server, Shared, handle};

pub type Receiver = Server<Vec<Value>>;

pub async fn start() -> io::Result<Receiver> {
    Server::serve(Vec::new(), Router::new().route("/", post(receive))).await
}

async fn receive(State(shared): State<Shared<Vec<Value>>>, Json(body): Json<Value>) -> Result<(), Failure> {
    handle(&shared, |received| {
        received.push(body);
        Ok(())
    })
}
