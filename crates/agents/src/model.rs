//! The provider APIs: where a call goes, and what its reply says about usage and failure.

use nachtwerk_core::budget::{Price, Usage};
use nachtwerk_core::words;
use secrecy::SecretString;
use serde_json::Value;

words! {
    Api {
        Anthropic = "anthropic",
        /// The Responses API, which OpenAI's newer models need for tools.
        OpenAi = "openai",
        /// Chat Completions, which nearly every other server speaks.
        OpenAiCompatible = "openai-compatible",
    }
}

#[derive(Clone, Debug)]
pub struct Model {
    pub api: Api,
    pub name: String,
    pub url: String,
    /// A local server may need none.
    pub key: Option<SecretString>,
    pub price: Option<Price>,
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
}

/// What a whole reply says, streamed or not.
#[derive(Default)]
pub(crate) struct Reading {
    pub usage: Option<Usage>,
    /// A stream can begin with status 200 and fail later.
    pub error: Option<String>,
}

pub(crate) fn read_reply(api: Api, body: &str) -> Reading {
    let streamed = body.lines().filter_map(|line| line.strip_prefix("data:"));
    let mut reading = Reading::default();
    let ends = [
        "message_stop",
        "[DONE]",
        "\"finish_reason\":\"",
        "\"finish_reason\": \"",
        "response.completed",
        "response.incomplete",
    ];
    if streamed.clone().next().is_some() && !streamed.clone().any(|event| ends.iter().any(|end| event.contains(end))) {
        reading.error = Some("the stream broke off".into());
    }
    for event in std::iter::once(body).chain(streamed).filter_map(|json| serde_json::from_str::<Value>(json).ok()) {
        let find = |name: &str| {
            [&event, &event["message"], &event["response"]].map(|part| &part[name]).into_iter().find(|v| v.is_object())
        };
        if let Some(error) = find("error").or((event["type"] == "error").then_some(&event)) {
            reading.error = Some(error.to_string());
        }
        if let Some(now) = find("usage").map(|usage| read_usage(api, usage)) {
            // Streams repeat running totals, and later events leave some fields out.
            let total = reading.usage.get_or_insert_default();
            total.input = total.input.max(now.input);
            total.output = total.output.max(now.output);
            total.cache_read = total.cache_read.max(now.cache_read);
            total.cache_write = total.cache_write.max(now.cache_write);
        }
    }
    reading
}

fn read_usage(api: Api, usage: &Value) -> Usage {
    let count = |value: &Value| value.as_u64().unwrap_or(0).min(u32::MAX.into());
    let (input, output) = match api {
        Api::Anthropic => {
            return Usage {
                input: count(&usage["input_tokens"]),
                output: count(&usage["output_tokens"]),
                cache_read: count(&usage["cache_read_input_tokens"]),
                cache_write: count(&usage["cache_creation_input_tokens"]),
            };
        }
        Api::OpenAi => ("input_tokens", "output_tokens"),
        Api::OpenAiCompatible => ("prompt_tokens", "completion_tokens"),
    };
    // OpenAI counts cached tokens as part of the input; Anthropic does not.
    let details = &usage[format!("{input}_details")];
    let (cache_read, cache_write) = (count(&details["cached_tokens"]), count(&details["cache_write_tokens"]));
    Usage {
        input: count(&usage[input]).saturating_sub(cache_read + cache_write),
        output: count(&usage[output]),
        cache_read,
        cache_write,
    }
}
