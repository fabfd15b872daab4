//! A model as the gateway calls it: where, with which credential, and what its use counts.

use nachtwerk_core::budget::{Amount, Price, Usage};
use nachtwerk_core::words;
use schemars::JsonSchema;
use secrecy::SecretString;

words! {
    #[derive(JsonSchema)]
    Api {
        Anthropic = "anthropic",
        // The Responses API, which OpenAI's newer models need for tools.
        OpenAi = "openai",
        // Chat Completions, which nearly every other server speaks.
        OpenAiCompatible = "openai-compatible",
    }
}

#[derive(Clone, Debug)]
pub struct Model {
    pub api: Api,
    pub provider: String,
    pub name: String,
    pub url: String,
    /// A local server may need none.
    pub key: Option<SecretString>,
    /// The key is a subscription's token, so its calls are not billed.
    pub subscription: bool,
    pub simulated: bool,
    /// The ChatGPT account that such a token is for.
    pub account_id: Option<String>,
    pub price: Option<Price>,
    /// How many tokens a conversation can hold.
    pub context: usize,
}

impl Api {
    pub(crate) fn path(self) -> &'static str {
        match self {
            Self::Anthropic => "messages",
            Self::OpenAi => "responses",
            Self::OpenAiCompatible => "chat/completions",
        }
    }
}

impl Model {
    /// Anthropic's base address is written without `/v1` and OpenAI's with it. Users write both for both.
    pub(crate) fn endpoint(&self) -> String {
        let base = self.url.trim_end_matches('/');
        let has_path = base.matches('/').count() > 2;
        let versioned = base.ends_with("/v1") || (has_path && self.api != Api::Anthropic);
        format!("{base}{}/{}", if versioned { "" } else { "/v1" }, self.api.path())
    }

    /// What `usage` counts against caps.
    pub fn counted(&self, usage: Usage) -> Amount {
        let cost = if self.subscription { 0 } else { self.price.unwrap_or(Price::ASSUMED).of(&usage) };
        Amount { tokens: usage.counted(), cost }
    }

    /// The most that a call of this size can count, whatever the cache does.
    pub(crate) fn most(&self, input: u64, output: u64) -> Amount {
        let none = Usage { output, ..Usage::default() };
        self.counted(Usage { input, ..none }).zip(self.counted(Usage { cache_write: input, ..none }), u64::max)
    }
}
