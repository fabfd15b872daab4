//! Readers of the text that users write. Each takes a string and returns a value, or says where it is wrong.

pub mod spec;
pub mod takt;
