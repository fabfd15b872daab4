//! Values that are checked as they are read, so that a mistake is reported at its line.

use std::path::PathBuf;
use std::time::Duration;

use nachtwerk_core::budget::{self, Micros};
use regex::Regex;
use schemars::JsonSchema;
use secrecy::SecretString;
use serde::Deserialize;

use crate::{Error, Result, text_file};

/// Where a secret is kept.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(!try_from, with = "String", title = "secret")]
pub enum Secret {
    Variable(String),
    File(PathBuf),
    /// An address that is written out, because it needs no protection.
    Address(SecretString),
}

impl TryFrom<String> for Secret {
    type Error = &'static str;

    fn try_from(text: String) -> std::result::Result<Self, Self::Error> {
        match text.split_once(':') {
            Some(("env", name)) => Ok(Self::Variable(name.trim().to_owned())),
            Some(("file", path)) if path.starts_with('/') => Ok(Self::File(path.into())),
            Some(("http" | "https" | "postgres" | "postgresql" | "smtp" | "smtps", _)) => {
                Ok(Self::Address(text.into()))
            }
            _ => Err(
                "say where this is kept, as \"env:VARIABLE\" or \"file:/absolute/path\"; only an https://, http://, smtp:// or postgres:// address can be written out",
            ),
        }
    }
}

impl Secret {
    pub(super) fn made_up(value: &str) -> Self {
        Self::Address(value.into())
    }

    /// `purpose` completes "it should hold …".
    pub fn read(&self, purpose: &str) -> Result<SecretString> {
        let (value, place) = match self {
            Self::Address(address) => return Ok(address.clone()),
            Self::Variable(name) => {
                (std::env::var(name).unwrap_or_default(), format!("the variable {name} is not set"))
            }
            Self::File(path) => (text_file::read(path)?, format!("{} is empty", path.display())),
        };
        match value.trim() {
            "" => Err(Error::Input(format!("{place}; it should hold {purpose}"))),
            value => Ok(value.into()),
        }
    }
}

/// Text such as `"90s"`, or a number of seconds.
#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
#[serde(try_from = "toml::Value")]
#[schemars(try_from = "String", title = "duration", extend("type" = ["string", "number"]))]
pub struct Time(pub Duration);

impl TryFrom<toml::Value> for Time {
    type Error = &'static str;

    fn try_from(value: toml::Value) -> std::result::Result<Self, Self::Error> {
        let text = value.as_str().map_or_else(|| format!("{value}s"), str::to_owned);
        budget::duration(&text).map(Self).ok_or("write a duration of up to a week, such as \"90s\" or \"1h 30m\"")
    }
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(!try_from, with = "String", title = "regular expression")]
pub struct Pattern(pub Regex);

impl TryFrom<String> for Pattern {
    type Error = String;

    fn try_from(text: String) -> std::result::Result<Self, String> {
        let why = |error: regex::Error| error.to_string().lines().last().unwrap_or_default().replace("error: ", "");
        Regex::new(&text)
            .map(Self)
            .map_err(|error| format!("this is no regular expression: {}; correct it", why(error)))
    }
}

#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
#[serde(try_from = "f64")]
#[schemars(title = "dollars")]
pub struct Dollars(pub Micros);

impl TryFrom<f64> for Dollars {
    type Error = &'static str;

    fn try_from(dollars: f64) -> std::result::Result<Self, Self::Error> {
        (1e-6..1e9)
            .contains(&dollars)
            .then(|| Self(budget::micros(dollars)))
            .ok_or("write a positive sum in US dollars, such as 2.50")
    }
}

/// Bytes, written such as `"512M"` or `"4 GiB"`.
#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(title = "size")]
pub struct Size(pub u64);

impl TryFrom<String> for Size {
    type Error = &'static str;

    fn try_from(text: String) -> std::result::Result<Self, Self::Error> {
        let text = text.to_uppercase();
        let in_unit = |(unit, bits): (char, u32)| {
            let number: f64 = text.trim_end_matches(['I', 'B', ' ']).strip_suffix(unit)?.trim().parse().ok()?;
            (number >= 0.0).then(|| Self((number * (1_u64 << bits) as f64) as u64))
        };
        [('M', 20), ('G', 30), ('T', 40)].into_iter().find_map(in_unit).ok_or("write a size such as \"512M\" or \"4G\"")
    }
}
