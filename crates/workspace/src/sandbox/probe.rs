//! Proves at start-up that sandboxes work and isolate on this machine. Without that proof nothing runs.

use std::sync::Arc;
use std::time::Duration;

use tokio::io::AsyncReadExt;
use tokio::net::TcpListener;

use super::{Command, Mounts, Sandbox, broken};
use crate::{At, Environment, Error, Folder, Result, Site, Stack};

const SCRIPT: &str = r#"
fail() { echo "$1"; exit 1; }
[ -e "$1" ] && fail "a file outside is visible"
[ -w /usr ] || [ -w /proc/sys/kernel/core_pattern ] && fail "the machine's files are writable"
while read -r name value; do
    [ "$name" = CapEff: ] && [ "$value" != 0000000000000000 ] && fail "it has capabilities"
done < /proc/self/status
rm -r old && mkdir old || fail "the overlay cannot be changed"
sleep 1000 &
"#;

const ADVICE: &str =
    "Nachtwerk needs Linux 5.11 or later with unprivileged user namespaces, and has no mode without them.
  Ubuntu 24.04 and later: install the .deb, or the AppArmor profile config/nachtwerk.apparmor
  Debian and others: sysctl user.max_user_namespaces=15000 kernel.unprivileged_userns_clone=1
  Docker: --security-opt seccomp=unconfined --security-opt apparmor=unconfined --security-opt systempaths=unconfined
  The cache folder must be on a local file system such as ext4, XFS or Btrfs, not on NFS or another overlay";

pub async fn probe(site: &Arc<Site>) -> Result<()> {
    site.cgroup.get_or_init(super::delegated);
    attempt(site).await.map_err(|error| match error {
        Error::Sandbox(cause) => Error::Sandbox(format!("{cause}\n{ADVICE}")),
        other => other,
    })
}

async fn attempt(site: &Arc<Site>) -> Result<()> {
    let require = |holds: bool, otherwise: &str| if holds { Ok(()) } else { Err(Error::Sandbox(otherwise.to_owned())) };
    let lower = site.scratch()?;
    lower.write("old/marker", "", 0o644)?;
    let marker = lower.path().join("old/marker");
    let stack = Stack::default().with_files(lower);
    let sandbox = Sandbox::start(site, &Environment::default(), Mounts::of(&stack)).await?;

    let outside = TcpListener::bind("127.0.0.1:0").await.map_err(broken)?;
    let port = outside.local_addr().map_err(broken)?.port();
    require(sandbox.connect(port).await.is_err(), "the machine's network is reachable")?;

    let mut command = Command::shell(SCRIPT);
    command.argv.extend(["probe".to_owned(), marker.display().to_string()]);
    let mut process = sandbox.spawn(command).await?;
    require(process.wait().await?.code == 0, process.output.text().trim())?;

    let remains = sandbox.close().await;
    let changed = Folder::open(&remains.project()).and_then(|upper| upper.folder("old")).at(remains.project())?;
    require(marker.exists() && changed.is_opaque(), "the overlay does not record its changes")?;
    // The pipe closes only when the background process that holds it has died.
    let closed = tokio::time::timeout(Duration::from_secs(10), process.pipe.read_to_end(&mut Vec::new())).await.is_ok();
    require(closed, "a process outlived its sandbox")
}
