//! Opening the configured database, backing it up, and moving a factory into another.

use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;

use nachtwerk_store::Store;
use nachtwerk_workspace::{At, random_hex};
use secrecy::ExposeSecret;

use crate::config::{Config, Secret};
use crate::{Error, Factory, Result};

async fn postgres(config: &Config, address: &Secret) -> Result<Store> {
    let url = address.read("the address of the Postgres database")?;
    if !url.expose_secret().starts_with("postgres") {
        return Err(Error::Input("`database` must be a postgres:// address; leave it out to use SQLite".into()));
    }
    Ok(Store::postgres(url.expose_secret(), config.lease()).await?)
}

pub(crate) async fn open(config: &Config) -> Result<Store> {
    if let Some(address) = &config.database {
        return postgres(config, address).await;
    }
    // It holds holdouts and clients' code.
    let state = &config.home.state;
    DirBuilder::new().recursive(true).mode(0o700).create(state).at(state)?;
    let lock = File::open(state).at(state)?;
    lock.lock().at(state)?;
    Ok(Store::sqlite(&state.join("nachtwerk.db"), config.lease()).await?)
}

impl Factory {
    /// Writes a SQLite file, from either database. It gets its name only once it is whole. Returns the number of rows.
    pub async fn back_up(&self, file: &Path) -> Result<u64> {
        if file.exists() {
            return Err(Error::Input(format!("{} exists; name a new file", file.display())));
        }
        let partial = file.with_added_extension(format!("partial-{}", random_hex(3)));
        File::options().write(true).create_new(true).mode(0o600).open(&partial).at(file)?;
        let written = async {
            let target = Store::sqlite(&partial, self.config().lease()).await?;
            let rows = self.store.copy_to(&target).await;
            target.seal().await?;
            let empty = || {
                Error::Input(format!(
                    "the factory at {} holds nothing; check NACHTWERK_HOME",
                    self.config().home.config.display()
                ))
            };
            let rows = Some(rows?).filter(|rows| *rows > 0).ok_or_else(empty)?;
            fs::rename(&partial, file)
                .and_then(|()| File::open(std::path::absolute(file)?.with_file_name(""))?.sync_all())
                .at(file)?;
            Ok(rows)
        };
        written.await.inspect_err(|_| drop(fs::remove_file(&partial)))
    }

    /// Fills this factory's empty database from a backup.
    pub async fn restore_from(&self, file: &Path) -> Result<u64> {
        // Opening it would bring it up to date, and an older Nachtwerk could no longer read it.
        let scratch = self.site()?.scratch()?;
        let copy = scratch.path().join("backup");
        if fs::copy(file, &copy).is_err() || !Store::is_whole(&copy).await {
            return Err(Error::Input(format!(
                "{} is missing, damaged or no backup; name a file that `nachtwerk db backup` wrote",
                file.display()
            )));
        }
        fs::set_permissions(&copy, fs::Permissions::from_mode(0o600)).at(&copy)?;
        Ok(Store::sqlite(&copy, self.config().lease()).await?.copy_to(&self.store).await?)
    }

    /// What a daemon recorded meanwhile would stay behind, so none may run.
    pub async fn copy_to(&self, address: &Secret) -> Result<u64> {
        if let Some(worker) = self.store.workers().await?.first() {
            return Err(Error::Input(format!(
                "a daemon is at work on {}; stop it first, or wait out its lease",
                worker.host
            )));
        }
        Ok(self.store.copy_to(&postgres(&self.config(), address).await?).await?)
    }
}
