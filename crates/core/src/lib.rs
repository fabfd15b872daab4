//! The part of Nachtwerk that decides: graphs and their proofs, artifact types, and the run state machine.
//!
//! Nothing here does I/O, awaits or reads a clock, so the same events always lead to the same state.

pub mod artifact;
pub mod budget;
pub mod graph;
pub mod guard;
pub mod odds;
pub mod run;
pub mod text;

mod digest;

pub use digest::Digest;

/// Declares an enum of fixed words, spelled the same in graphs, JSON, the database and messages.
#[macro_export]
macro_rules! words {
    ($(#[$meta:meta])* $name:ident { $($(#[$doc:meta])* $variant:ident = $word:literal,)+ }) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
        $(#[$meta])*
        pub enum $name {
            $($(#[$doc])* #[serde(rename = $word)] $variant,)+
        }

        impl $name {
            pub fn as_str(self) -> &'static str {
                match self {
                    $(Self::$variant => $word,)+
                }
            }

            pub fn parse(word: &str) -> Option<Self> {
                match word {
                    $($word => Some(Self::$variant),)+
                    _ => None,
                }
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(self.as_str())
            }
        }
    };
}
