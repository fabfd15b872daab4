//! The launcher: a fresh process that holds no secret, builds one sandbox and waits for its end.
//!
//! hakoniwa forks its caller and ties the child to the calling thread, so the daemon cannot be that caller.

use std::io;
use std::os::fd::AsRawFd;
use std::path::PathBuf;

use hakoniwa::{Container, MountOptions, Namespace, Runctl};
use rustix::mount::MountFlags;
use rustix::thread::UnshareFlags;
use serde::{Deserialize, Serialize};

use super::{PROGRAM, PROJECT, wire};

/// The user and group of everything inside. It is not 0, so `exec` drops all capabilities.
pub(super) const USER: u32 = 1000;

/// All that a sandbox contains. It is an argument, which any user of the machine can read, so it has no variables.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Layout {
    /// An empty folder. The paths in overlay options are relative to it.
    pub root: String,
    pub mounts: Vec<(String, Mount)>,
    pub cgroup: Option<PathBuf>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Mount {
    ReadOnly(String),
    Writable(String),
    Overlay(String),
    Memory,
    Link(String),
    Text(String),
}

pub fn launch(layout: &str) -> io::Result<()> {
    let layout: Layout = serde_json::from_str(layout)?;
    // A session of its own: no terminal to read or to type into, and no Ctrl-C from the daemon's.
    rustix::process::setsid()?;
    layout.cgroup.map(|cgroup| std::fs::write(cgroup.join("cgroup.procs"), "0")).transpose()?;
    let is_root = rustix::process::geteuid().is_root();
    enter_user_and_network()?;
    unshare(UnshareFlags::NEWNS)?;
    // Making and removing its many mount points on a disk would cost more than the rest of a small step.
    rustix::mount::mount("tmpfs", &layout.root, "tmpfs", MountFlags::NOSUID | MountFlags::NODEV, c"mode=755,size=1m")?;
    if is_root {
        protect_devices()?;
    }
    let mut container = Container::empty();
    for namespace in [Namespace::Mount, Namespace::Pid, Namespace::Ipc, Namespace::Uts] {
        container.unshare(namespace);
    }
    container.rootdir(&layout.root).hostname("sandbox").runctl(Runctl::MountFallback).devfsmount("/dev");
    // Under a daemon that runs as root, the sandbox's user owns the machine's /proc/sys.
    let inert = MountOptions::NOSUID | MountOptions::NODEV | MountOptions::NOEXEC | MountOptions::RDONLY;
    container.mount("proc", "/proc", "proc", inert, None);
    for (target, mount) in &layout.mounts {
        match mount {
            Mount::ReadOnly(source) => container.bindmount_ro(source, target),
            Mount::Writable(source) => container.bindmount_rw(source, target),
            Mount::Overlay(options) => {
                container.mount("overlay", target, "overlay", MountOptions::NOSUID, Some(options.clone()))
            }
            Mount::Memory => container.tmpfsmount(target),
            Mount::Link(original) => container.symlink(original, target),
            Mount::Text(text) => {
                let folder = target.rsplit_once('/').map_or("/", |(folder, _)| folder);
                container.dir(folder, 0o755).file(target, text)
            }
        };
    }
    let mut init = container.command(PROGRAM);
    let status = init.arg(super::INIT).current_dir(PROJECT).status().map_err(io::Error::other)?;
    if status.success() { Ok(()) } else { Err(io::Error::other(status.reason)) }
}

/// Done here and not by hakoniwa, which leaves loopback down when nobody can bring it up any more.
#[expect(unsafe_code)]
fn enter_user_and_network() -> io::Result<()> {
    let step = |what: &'static str| move |error| io::Error::other(format!("cannot {what}: {error}"));
    let (uid, gid) = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
    unshare(UnshareFlags::NEWUSER | UnshareFlags::NEWNET).map_err(step("create a user namespace"))?;
    for (file, text) in
        [("setgroups", "deny".into()), ("uid_map", format!("{USER} {uid} 1")), ("gid_map", format!("{USER} {gid} 1"))]
    {
        std::fs::write(format!("/proc/self/{file}"), text).map_err(step("map the user"))?;
    }
    let socket = wire::socket(false)?;
    let mut request = libc::ifreq {
        ifr_name: std::array::from_fn(|i| b"lo".get(i).map_or(0, |&byte| byte as libc::c_char)),
        ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_flags: libc::IFF_UP as libc::c_short },
    };
    // SAFETY: SIOCSIFFLAGS reads one `ifreq`, and `request` is one that outlives the call.
    match unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS as _, &raw mut request) } {
        0 => Ok(()),
        _ => Err(step("bring up loopback")(io::Error::last_os_error())),
    }
}

/// Under a daemon that runs as root, the sandbox's user owns the device files and could change their modes. The
/// sandbox's mounts of them inherit being read-only, which still lets it use them.
fn protect_devices() -> io::Result<()> {
    for device in ["/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty"] {
        let locked = MountFlags::from_bits_truncate(rustix::fs::statvfs(device)?.f_flag.bits() as u32)
            & (MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC);
        rustix::mount::mount_bind(device, device)?;
        rustix::mount::mount_remount(device, locked | MountFlags::BIND | MountFlags::RDONLY, "")?;
    }
    Ok(())
}

#[expect(unsafe_code)]
fn unshare(namespaces: UnshareFlags) -> io::Result<()> {
    // SAFETY: the danger of `unshare` lies in `CLONE_FILES`, and both callers name only namespaces.
    Ok(unsafe { rustix::thread::unshare_unsafe(namespaces) }?)
}
