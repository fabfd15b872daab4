//! What a sandbox sees of the machine: its programs and libraries, read-only, and a few harmless files from `/etc`.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use super::launch::{Mount, USER};
use super::{HOME, PROJECT};
use crate::{Error, Result};

const VISIBLE: [&str; 23] = [
    "/usr",
    "/bin",
    "/sbin",
    "/lib",
    "/lib32",
    "/lib64",
    "/etc/alternatives",
    "/etc/ld.so.cache",
    "/etc/os-release",
    "/etc/debian_version",
    "/etc/mime.types",
    "/etc/protocols",
    "/etc/services",
    "/etc/fonts",
    "/etc/chromium.d",
    "/etc/ssl/certs",
    "/etc/ssl/cert.pem",
    "/etc/ssl/openssl.cnf",
    "/etc/pki/ca-trust",
    "/etc/pki/tls/certs",
    "/etc/pki/tls/openssl.cnf",
    "/etc/ca-certificates",
    "/etc/crypto-policies",
];
const CA_BUNDLES: [&str; 2] = ["/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt"];
/// A toolchain folder that holds one of these is somebody's home, or holds their tokens.
const CREDENTIALS: [&str; 10] = [
    "credentials.toml",
    "credentials",
    ".npmrc",
    ".pypirc",
    ".netrc",
    ".git-credentials",
    ".ssh",
    ".aws",
    "settings.xml",
    "gradle.properties",
];

pub(crate) struct System {
    mounts: Vec<(String, Mount)>,
    /// Making a mount read-only leaves those below it writable, so each needs a mount of its own.
    mount_points: Vec<PathBuf>,
    env: BTreeMap<String, String>,
}

impl System {
    pub fn survey() -> Self {
        let table = fs::read_to_string("/proc/self/mountinfo").unwrap_or_default();
        let mount_points = table.lines().filter_map(|line| line.split(' ').nth(4));
        let mut system = Self {
            mounts: Vec::new(),
            mount_points: mount_points.map(|path| path.replace("\\040", " ").into()).collect(),
            env: BTreeMap::new(),
        };
        // Debian keeps the settings of each Java runtime in /etc.
        let java = fs::read_dir("/etc").into_iter().flatten().flatten().map(|entry| entry.path());
        let java = java.filter(|path| path.to_string_lossy().starts_with("/etc/java"));
        for path in VISIBLE.iter().map(PathBuf::from).chain(java).filter(|path| path.exists()) {
            match fs::read_link(&path).ok().filter(|_| !path.starts_with("/etc")) {
                Some(target) => system.mounts.push((text(&path), Mount::Link(text(&target)))),
                None => system.mounts.extend(system.read_only(&path)),
            }
        }
        let files = [
            ("passwd", format!("nachtwerk:x:{USER}:{USER}::{HOME}:/bin/sh\nnobody:x:65534:65534::/:/bin/false\n")),
            ("group", format!("nachtwerk:x:{USER}:\nnogroup:x:65534:\n")),
            ("hosts", "127.0.0.1 localhost sandbox\n::1 ip6-localhost\n".to_owned()),
        ];
        system.mounts.extend(files.map(|(name, content)| (format!("/etc/{name}"), Mount::Text(content))));
        // Some tools trust only their own list unless told, and a registry may be signed by the machine's own CA.
        let bundle = CA_BUNDLES.iter().find(|bundle| Path::new(bundle).exists());
        let trust = ["SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS", "REQUESTS_CA_BUNDLE"].map(|name| Some((name, *bundle?)));
        let fixed = [("HOME", HOME), ("USER", "nachtwerk"), ("PWD", PROJECT), ("LANG", "C.UTF-8"), ("CI", "true")];
        system.env = fixed.into_iter().chain(trust.into_iter().flatten()).map(|(k, v)| (k.into(), v.into())).collect();
        system
    }

    fn read_only(&self, path: &Path) -> Vec<(String, Mount)> {
        let below = self.mount_points.iter().filter(|point| point.starts_with(path) && point.exists());
        below.map(PathBuf::as_path).chain([path]).map(|path| (text(path), Mount::ReadOnly(text(path)))).collect()
    }

    /// The mounts and variables of a sandbox with these toolchains.
    pub(super) fn with(&self, toolchains: &[PathBuf]) -> (Vec<(String, Mount)>, BTreeMap<String, String>) {
        let mut mounts = self.mounts.clone();
        let mut path = vec!["/nachtwerk/bin".to_owned(), format!("{HOME}/.local/bin")];
        for folder in toolchains {
            mounts.extend(self.read_only(folder));
            path.push(text(&Some(folder.join("bin")).filter(|bin| bin.is_dir()).unwrap_or(folder.clone())));
        }
        path.push("/usr/local/bin:/usr/bin:/bin:/usr/local/sbin:/usr/sbin:/sbin".to_owned());
        let mut env = self.env.clone();
        env.insert("PATH".into(), path.join(":"));
        (mounts, env)
    }
}

/// Refuses toolchain folders that would show a sandbox any of `secret`, or somebody's credentials.
pub fn check_toolchains(toolchains: &[PathBuf], secret: &[&Path]) -> Result<()> {
    let secret: Vec<_> = secret.iter().map(|path| path.canonicalize().unwrap_or(path.to_path_buf())).collect();
    for path in toolchains.iter().map(PathBuf::as_path).chain([Path::new("/usr")]) {
        let refuse = |why: String| Err(Error::Toolchain { path: path.to_owned(), why });
        let Some(real) = path.canonicalize().ok().filter(|real| path.is_absolute() && real.is_dir()) else {
            return refuse("is not the absolute path of a folder; correct it".into());
        };
        if let Some(secret) = secret.iter().find(|secret| secret.starts_with(&real) || real.starts_with(secret)) {
            return refuse(format!("would show sandboxes {}; keep the two apart", secret.display()));
        }
        if let Some(name) = CREDENTIALS.iter().find(|name| real.join(name).exists()) {
            return refuse(format!(
                "holds `{name}`; name only the folders inside it that are needed, such as its `bin`"
            ));
        }
        let own = ["/etc", "/proc", "/dev", "/tmp", "/nachtwerk", PROJECT, HOME];
        if own.iter().any(|own| Path::new(own).starts_with(&real) || (*own != "/tmp" && path.starts_with(own))) {
            return refuse("is a place that the sandbox makes for itself; move the toolchain elsewhere".into());
        }
    }
    Ok(())
}

pub(super) fn text(path: &Path) -> String {
    path.to_string_lossy().into_owned()
}
