//! The factory: its configuration, the worker that runs steps, and the operations that every interface calls.
//!
//! A spec enters through [`Order`] and [`Factory::submit`]. From then on each event is decided by the core's state
//! machine, recorded by `factory`, and acted on by `worker` and `step`.

pub mod acceptance;
pub mod adopt;
pub mod config;
pub mod costs;
pub mod draw;
pub mod eval;
pub mod graphs;
pub mod operator;
pub mod views;

mod crash;
mod database;
mod error;
mod factory;
mod github;
mod housekeeping;
mod inventory;
mod notices;

mod order;
mod queue;
mod skills;
mod specs;
mod start;
mod steer;
mod step;
mod submit;
mod text_file;
mod troubles;
mod worker;

pub use error::{Error, Result};
pub use factory::Factory;
pub use nachtwerk_store::{Presence, Scope};
pub use order::Order;
pub use queue::{Reception, Sighting, Standing};
pub use specs::read_spec;
pub use steer::Reply;
pub use submit::{Key, Submitted};
pub use worker::{Shift, Worker};
