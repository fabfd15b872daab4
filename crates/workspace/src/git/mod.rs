//! Git: the `git` program for transport and base checkouts, libgit2 for objects.

mod attributes;
mod extras;
mod ignores;
mod index;
mod layer;
mod mirror;
mod program;
mod remote;
mod snapshot;
mod tree;
mod vet;

pub(crate) use ignores::keep_only_ignored;
pub(crate) use layer::{write_changes, write_layer};
pub use mirror::Mirror;
pub use program::tether;
pub use remote::{Remote, TokenSource};
pub(crate) use snapshot::snapshot;
pub(crate) use tree::{Became, changes, mode, pack};
pub(crate) use vet::{leave_out, vet};
