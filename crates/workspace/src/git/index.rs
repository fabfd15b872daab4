//! Patches a git index (format 2) that we wrote or had git write.
//!
//! Each layer needs one, or `git ls-files` in a check would miss the builder's files. Loading and saving it through
//! libgit2 costs more than all the rest of a step on a large repository; copying the entries as bytes does not.

use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use sha2::Digest;

use super::Became;

const SIGNATURE: &[u8] = b"DIRC\0\0\0\x02";
/// Times, device, inode, mode, owner and size, each four bytes.
const STAT: usize = 40;
const MODE: usize = 24;

pub fn patch(old: &[u8], changes: &[(PathBuf, Became)], id_size: usize) -> io::Result<Vec<u8>> {
    let path_at = STAT + id_size + 2;
    let mut entries = parse(old, path_at).ok_or_else(|| io::Error::other("it is not a git index of format 2"))?;
    let mut added = Vec::new();
    for (path, became) in changes {
        let path = path.as_os_str().as_bytes();
        let position = |suffix: &[u8]| entries.partition_point(|(other, _)| other.iter().lt(path.iter().chain(suffix)));
        // `0` is the byte after `/`.
        let below = if matches!(became, Became::Folder(_)) { 0..0 } else { position(b"/")..position(b"0") };
        for stale in (position(b"")..position(b"\0")).chain(below) {
            entries[stale].1 = &[];
        }
        if let Became::Leaf(id, mode) = became {
            // With all else zero, git compares the file's content when it first looks.
            let mut entry = vec![0; STAT];
            entry[MODE..MODE + 4].copy_from_slice(&mode.to_be_bytes());
            entry.extend([id.as_bytes(), &(path.len().min(0xfff) as u16).to_be_bytes(), path].concat());
            entry.resize(padded(entry.len()), 0);
            added.push((path, entry));
        }
    }
    entries.retain(|(_, entry)| !entry.is_empty());
    entries.extend(added.iter().map(|(path, entry)| (*path, entry.as_slice())));
    entries.sort_by_key(|(path, _)| *path);

    let mut new = Vec::with_capacity(old.len() + added.len() * 128);
    new.extend([SIGNATURE, &(entries.len() as u32).to_be_bytes()].concat());
    entries.iter().for_each(|(_, entry)| new.extend_from_slice(entry));
    let checksum = if id_size == 20 { sha1::Sha1::digest(&new).to_vec() } else { sha2::Sha256::digest(&new).to_vec() };
    new.extend(checksum);
    Ok(new)
}

/// Each entry's path, and all its bytes. Extensions are caches, and are dropped.
fn parse(index: &[u8], path_at: usize) -> Option<Vec<(&[u8], &[u8])>> {
    let (count, mut rest) = index.strip_prefix(SIGNATURE)?.split_first_chunk()?;
    let entry = |_| {
        let path = std::ffi::CStr::from_bytes_until_nul(rest.get(path_at..)?).ok()?.to_bytes();
        Some((path, rest.split_off(..padded(path_at + path.len()))?))
    };
    (0..u32::from_be_bytes(*count)).map(entry).collect()
}

/// An entry ends with one to eight NULs.
fn padded(size: usize) -> usize {
    (size + 8) & !7
}
