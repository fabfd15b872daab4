//! Reading a folder that a sandbox wrote, or is still writing.
//!
//! Every access is relative to an open descriptor and follows no link, so no trick with links or renames can lead
//! the daemon to a file outside. Nothing but regular files is opened, and reads are bounded.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags};
use rustix::io::Errno;

const OPAQUE: &str = "user.overlay.opaque";
/// Deeper trees are refused, since each level holds a descriptor and a stack frame.
const MAX_DEPTH: usize = 100;

pub struct Folder {
    fd: OwnedFd,
    depth: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Entry {
    Folder,
    File {
        executable: bool,
    },
    Link,
    /// Overlayfs's mark for a deleted path, or a socket or pipe.
    Other,
}

impl Folder {
    /// Opens a folder whose own path no sandbox can change.
    pub fn open(path: &Path) -> io::Result<Self> {
        Ok(Self { fd: File::open(path)?.into(), depth: 0 })
    }

    /// Sorted by name.
    pub fn entries(&self) -> io::Result<Vec<(OsString, Entry)>> {
        let mut entries = Vec::new();
        for entry in fs::Dir::read_from(&self.fd)? {
            let name = OsStr::from_bytes(entry?.file_name().to_bytes()).to_owned();
            if name != "." && name != ".." {
                entries.extend(self.entry(&name)?.map(|entry| (name, entry)));
            }
        }
        entries.sort_by(|a, b| a.0.cmp(&b.0));
        Ok(entries)
    }

    pub fn entry(&self, name: impl AsRef<OsStr>) -> io::Result<Option<Entry>> {
        let stat = match fs::statat(&self.fd, name.as_ref(), AtFlags::SYMLINK_NOFOLLOW) {
            Err(Errno::NOENT) => return Ok(None),
            other => other?,
        };
        Ok(Some(match FileType::from_raw_mode(stat.st_mode) {
            FileType::Directory => Entry::Folder,
            FileType::RegularFile => Entry::File { executable: stat.st_mode & 0o100 != 0 },
            FileType::Symlink => Entry::Link,
            _ => Entry::Other,
        }))
    }

    pub fn folder(&self, name: impl AsRef<OsStr>) -> io::Result<Folder> {
        if self.depth >= MAX_DEPTH {
            return Err(io::Error::new(
                io::ErrorKind::InvalidData,
                format!("it lies more than {MAX_DEPTH} folders deep"),
            ));
        }
        Ok(Self { fd: self.child(name.as_ref(), FileType::Directory, Mode::RWXU)?, depth: self.depth + 1 })
    }

    pub fn read(&self, name: impl AsRef<OsStr>, limit: usize) -> io::Result<Vec<u8>> {
        let file = File::from(self.child(name.as_ref(), FileType::RegularFile, Mode::RUSR)?);
        let mut content = Vec::new();
        if file.metadata()?.len() > limit as u64 || file.take(limit as u64 + 1).read_to_end(&mut content)? > limit {
            return Err(io::Error::new(io::ErrorKind::InvalidData, format!("it is larger than {} MiB", limit >> 20)));
        }
        Ok(content)
    }

    pub fn link(&self, name: &OsStr) -> io::Result<OsString> {
        Ok(OsString::from_vec(fs::readlinkat(&self.fd, name, Vec::new())?.into_bytes()))
    }

    /// Pins `name` first and opens what was pinned, granting its owner the `needed` rights if they are missing.
    fn child(&self, name: &OsStr, expected: FileType, needed: Mode) -> io::Result<OwnedFd> {
        let pinned = fs::openat(&self.fd, name, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?;
        let mode = fs::fstat(&pinned)?.st_mode;
        if FileType::from_raw_mode(mode) != expected {
            return Err(io::Error::new(
                io::ErrorKind::InvalidData,
                "it is a link or another kind of file than expected",
            ));
        }
        let path = format!("/proc/self/fd/{}", pinned.as_raw_fd());
        if !Mode::from_raw_mode(mode).contains(needed) {
            fs::chmod(&path, Mode::from_raw_mode(mode) | needed)?;
        }
        Ok(File::open(path)?.into())
    }

    /// Whether overlayfs hides the lower layers' folder of the same name.
    pub(crate) fn is_opaque(&self) -> bool {
        let mut value = [0; 1];
        fs::fgetxattr(&self.fd, OPAQUE, &mut value).is_ok() && value == *b"y"
    }

    pub(crate) fn make_transparent(&self) -> io::Result<()> {
        Ok(if self.is_opaque() { fs::fremovexattr(&self.fd, OPAQUE) } else { Ok(()) }?)
    }

    /// Gives the owner full rights to every folder below, as far as that is possible.
    pub(crate) fn unlock(&self) {
        let folders = self.entries().unwrap_or_default().into_iter().filter(|(_, entry)| *entry == Entry::Folder);
        folders.filter_map(|(name, _)| self.folder(name).ok()).for_each(|folder| folder.unlock());
    }

    /// Removes a file or link, or a folder if it is empty.
    pub(crate) fn remove(&self, name: &OsStr, entry: Entry) -> io::Result<()> {
        match fs::unlinkat(&self.fd, name, if entry == Entry::Folder { AtFlags::REMOVEDIR } else { AtFlags::empty() }) {
            Err(Errno::NOTEMPTY) => Ok(()),
            other => Ok(other?),
        }
    }
}
