//! The program that `tests/fuzz/run` starts, for the reader that `$READER` names.
#![no_main]

use std::sync::LazyLock;

static READER: LazyLock<String> = LazyLock::new(|| std::env::var("READER").unwrap());

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| nachtwerk_fuzz::read(&READER, bytes));
