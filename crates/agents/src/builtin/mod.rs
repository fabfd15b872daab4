//! The built-in agent: ask the model, run the tools that it calls, repeat.
//!
//! It runs inside the sandbox and is trusted no more than any other program there. It enforces no limit of its
//! own, since the gateway does. Its standard output is the transcript.

mod tools;

use std::error::Error;
use std::process::ExitCode;

use futures_util::StreamExt;
use genai::adapter::AdapterKind;
use genai::chat::{
    CacheControl, ChatMessage, ChatOptions, ChatRequest, ChatStreamEvent, ContentPart, StreamEnd, Tool, ToolCall,
    ToolResponse,
};
use genai::resolver::{AuthData, Endpoint};
use genai::{ModelIden, ServiceTarget};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::Api;
use crate::drivers::Entry;

/// The argument with which our own binary becomes the agent.
pub const AGENT: &str = "__agent";

/// Replies in a row without a tool call, after which the model is taken to have given up.
pub(crate) const REMINDERS: usize = 2;
pub(crate) const REMINDER: &str =
    "Nobody reads plain messages. Go on working with your tools, and end by calling `submit`.";
const CUT_OFF: &str = "Your reply was cut off at the output limit and was dropped. Go on in smaller steps.";
/// About 130,000 tokens. Past it, old tool arguments and results are dropped.
const MAX_CONTEXT: usize = 400_000;
const DROPPED: &str = "[dropped to save room; read it again if you need it]";

#[derive(Serialize, Deserialize)]
pub(crate) struct Brief {
    pub port: u16,
    pub token: String,
    pub api: Api,
    pub model: String,
    pub system: String,
    pub message: String,
    pub has_shell: bool,
}

struct Agent {
    brief: Brief,
    http: reqwest::Client,
    client: genai::Client,
    tools: Vec<Tool>,
    messages: Vec<ChatMessage>,
}

/// Reads its brief from standard input.
pub async fn main() -> Result<ExitCode, Box<dyn Error>> {
    let brief: Brief = serde_json::from_reader(std::io::stdin().lock())?;
    // The gateway is plain HTTP on loopback, so loading certificates would be wasted time.
    let http = reqwest::Client::builder().no_proxy().tls_certs_only([]).build()?;
    let client = genai::Client::builder().with_reqwest(http.clone()).build()?;
    let mut agent =
        Agent { messages: vec![ChatMessage::user(brief.message.clone())], brief, http, client, tools: Vec::new() };
    let remote = agent.mcp("tools/list", json!({})).await?["tools"].as_array().cloned().unwrap_or_default();
    let describe = |tool: Value| {
        let described = Tool::new(tool["name"].as_str().unwrap_or_default())
            .with_description(tool["description"].as_str().unwrap_or_default())
            .with_schema(tool["inputSchema"].clone());
        // Unless told otherwise, the Responses API makes every optional argument required.
        Tool { strict: (agent.brief.api == Api::OpenAi).then_some(false), ..described }
    };
    agent.tools = tools::list(agent.brief.has_shell).into_iter().chain(remote).map(describe).collect();
    agent.work().await
}

impl Agent {
    async fn work(&mut self) -> Result<ExitCode, Box<dyn Error>> {
        let mut idle = 0;
        while idle <= REMINDERS {
            if self.messages.iter().map(ChatMessage::size).sum::<usize>() > MAX_CONTEXT {
                self.forget();
            }
            let reply = match self.ask().await {
                Ok(reply) => reply,
                Err(error) if is_overflow(&error) && self.forget() => continue,
                Err(error) => {
                    print!("{}", Entry::Error(&format!("The model call failed: {error}")));
                    return Ok(ExitCode::FAILURE);
                }
            };
            let text = reply.captured_texts().unwrap_or_default().concat();
            if !text.trim().is_empty() {
                print!("{}", Entry::Text(&text));
            }
            let cut_off = reply.captured_stop_reason.as_ref().is_some_and(|reason| reason.is_max_tokens());
            let calls: Vec<_> = reply.captured_tool_calls().unwrap_or_default().into_iter().cloned().collect();
            let Some(mut message) = reply.into_assistant_message_for_tool_use().filter(|_| !cut_off) else {
                self.messages.extend((!text.trim().is_empty()).then(|| ChatMessage::assistant(text)));
                self.messages.push(ChatMessage::user(if cut_off { CUT_OFF } else { REMINDER }));
                idle += 1;
                continue;
            };
            idle = 0;
            // Arguments that were not JSON would make the provider refuse every later request.
            for part in message.content.iter_mut() {
                if let ContentPart::ToolCall(call) = part
                    && !call.fn_arguments.is_object()
                {
                    call.fn_arguments = json!({});
                }
            }
            let mut responses = Vec::new();
            for call in &calls {
                print!("{}", Entry::Call(&call.fn_name, &call.fn_arguments));
                let result = self.call(call).await?;
                let is_final = result.is_ok() && matches!(call.fn_name.as_str(), "submit" | "escalate");
                let text = result.unwrap_or_else(|why| format!("Error: {why}"));
                print!("{}", Entry::Result(&text));
                if is_final {
                    return Ok(ExitCode::SUCCESS);
                }
                responses
                    .push(ToolResponse::from_tool_call(call, if text.is_empty() { "(empty)".into() } else { text }));
            }
            self.messages.extend([message, responses.into()]);
        }
        Ok(ExitCode::SUCCESS)
    }

    async fn ask(&self) -> Result<StreamEnd, Box<dyn Error>> {
        let Brief { port, token, api, model, system, .. } = &self.brief;
        let adapter = match api {
            Api::Anthropic => AdapterKind::Anthropic,
            Api::OpenAi => AdapterKind::OpenAIResp,
            Api::OpenAiCompatible => AdapterKind::OpenAI,
        };
        let target = ServiceTarget {
            endpoint: Endpoint::from_owned(format!("http://127.0.0.1:{port}/v1/")),
            auth: AuthData::from_single(token),
            // genai would read a name that ends in `-max` as a reasoning effort. The gateway puts the real one in.
            model: ModelIden::new(adapter, if *api == Api::Anthropic { model } else { "model" }),
        };
        let mut messages = self.messages.clone();
        // Anthropic caches only up to a mark. The others cache by themselves.
        if let (Api::Anthropic, Some(last)) = (api, messages.last_mut()) {
            last.options = Some(CacheControl::Ephemeral.into());
        }
        let request = ChatRequest::new(messages).with_system(system).with_tools(self.tools.clone());
        // Reasoning must go back with the next request. OpenAI's models without it refuse to be asked for it.
        let reasons = *api != Api::OpenAi
            || !(model.starts_with("gpt-4") || model.starts_with("gpt-3") || model.contains("chat"));
        let options = ChatOptions::default()
            .with_capture_content(true)
            .with_capture_tool_calls(true)
            .with_capture_reasoning_content(reasons);
        let mut stream = self.client.exec_chat_stream(target, request, Some(&options)).await?.stream;
        while let Some(event) = stream.next().await {
            if let ChatStreamEvent::End(end) = event? {
                return Ok(end);
            }
        }
        Err("the reply is not a complete event stream; check the provider's address and its `api`".into())
    }

    async fn call(&self, call: &ToolCall) -> Result<Result<String, String>, Box<dyn Error>> {
        if !call.fn_arguments.is_object() {
            return Ok(Err("the arguments are not a JSON object".into()));
        }
        if let Some(result) = tools::call(&call.fn_name, &call.fn_arguments, self.brief.has_shell).await {
            return Ok(result);
        }
        let result = self.mcp("tools/call", json!({ "name": call.fn_name, "arguments": call.fn_arguments })).await?;
        let text = result["content"][0]["text"].as_str().unwrap_or_default().to_owned();
        Ok(if result["isError"] == false { Ok(text) } else { Err(text) })
    }

    async fn mcp(&self, method: &str, params: Value) -> reqwest::Result<Value> {
        let request = json!({ "jsonrpc": "2.0", "id": 1, "method": method, "params": params });
        let post = self.http.post(format!("http://127.0.0.1:{}/mcp", self.brief.port)).bearer_auth(&self.brief.token);
        Ok(post.json(&request).send().await?.error_for_status()?.json::<Value>().await?["result"].take())
    }

    /// Drops the older half of the long tool arguments and results, all at once so that the provider's cache is lost
    /// only once. The last exchange stays, since the model has yet to read it.
    fn forget(&mut self) -> bool {
        let older = self.messages.len().saturating_sub(2);
        let parts = self.messages[..older].iter_mut().flat_map(|message| message.content.iter_mut());
        let texts = parts.flat_map(|part| match part {
            ContentPart::ToolResponse(response) => vec![&mut response.content],
            ContentPart::ToolCall(call) => {
                let values = call.fn_arguments.as_object_mut().into_iter().flat_map(|arguments| arguments.values_mut());
                values.filter_map(|value| if let Value::String(text) = value { Some(text) } else { None }).collect()
            }
            _ => Vec::new(),
        });
        let mut long: Vec<_> = texts.filter(|text| text.len() > 10 * DROPPED.len()).collect();
        long.truncate(long.len().div_ceil(2));
        long.iter_mut().for_each(|text| DROPPED.clone_into(text));
        !long.is_empty()
    }
}

/// Providers agree on no code for a context that is too long, only on some words.
fn is_overflow(error: &impl ToString) -> bool {
    let text = error.to_string().to_lowercase();
    ["too long", "too large", "context"].iter().any(|words| text.contains(words))
}
