//! The one way in which users' files are read: as UTF-8 of bounded size, the same however Windows saved them.

use std::fs::File;
use std::io::{ErrorKind, Read};
use std::path::Path;

use crate::{Error, Result};

const MAX_SIZE: u64 = 8 << 20;

/// The error is the cause alone, for a caller that names the file itself.
pub fn contents(path: &Path) -> std::result::Result<String, String> {
    let mut text = String::new();
    match File::open(path).and_then(|file| file.take(MAX_SIZE + 1).read_to_string(&mut text)) {
        Ok(size) if size as u64 > MAX_SIZE => Err(format!("it is larger than {} MiB; split it", MAX_SIZE >> 20)),
        Ok(_) if !text.contains('\0') => Ok(nachtwerk_core::text::normalised(&text)),
        Err(error) if error.kind() == ErrorKind::NotFound => Err("there is no such file; check the path".into()),
        Err(error) if error.kind() != ErrorKind::InvalidData => Err(error.to_string()),
        _ => Err("it is not UTF-8 text; save it as UTF-8".into()),
    }
}

pub fn read(path: &Path) -> Result<String> {
    contents(path).map_err(|cause| Error::Input(format!("cannot read {}: {cause}", path.display())))
}
