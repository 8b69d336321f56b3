//! MCP's messages, whichever transport carries them. Calls are judged on their way to a server, and
//! listings of tools on their way back.

mod listing;
mod pins;

use agent_run_policy::{Judgement, json};
use agent_run_recorder::{Action, Via};
use memchr::memmem;
use serde_json::{Value, json};

use crate::Referee;
use crate::meter::Exceeded;
use crate::referee::excuse;

const CALL: &str = "tools/call";
const INVALID_REQUEST: i32 = -32600;

/// One server, as one client talks to it.
pub struct McpServer {
    referee: Referee,
    /// What tells it from others, from run to run.
    identity: String,
    /// What all its endpoints have in common. An older transport lists tools on one, and calls them on another.
    place: String,
}

/// What a client's message is.
pub enum McpMessage {
    Call(McpCall),
    /// It withdraws the request with this id.
    Cancel(Value),
    Other,
}

pub struct McpCall {
    /// `None` if it expects no answer, which need not stop a server from making the call.
    pub id: Option<Value>,
    tool: String,
    arguments: Value,
}

/// Whether JSON could spell `word` in these bytes: plainly, with escapes, or in a wider encoding.
pub(crate) fn may_spell(bytes: &[u8], word: &str) -> bool {
    [word.as_bytes(), b"\\u", b"\0"].iter().any(|sign| memmem::find(bytes, sign).is_some())
}

/// Whether some reader could take these bytes for a JSON object or list. `None` while they are blank.
pub(crate) fn may_be_json(bytes: &[u8]) -> Option<bool> {
    // Byte order marks, and the padding of UTF-16 and UTF-32. That is never as long as gRPC's.
    let is_blank =
        |byte: &&u8| byte.is_ascii_whitespace() || b"\0\xef\xbb\xbf\xfe\xff".contains(byte);
    if bytes.starts_with(&[0; 4]) {
        return Some(false);
    }
    bytes.iter().find(|byte| !is_blank(byte)).map(|first| b"{[".contains(first))
}

impl McpServer {
    pub fn new(referee: Referee, place: String, endpoint: &str) -> McpServer {
        McpServer { referee, identity: format!("{place}{endpoint}"), place }
    }

    /// Fails with the answer to give, where a server could find a call that is not judged.
    pub fn read(&self, bytes: &[u8]) -> Result<McpMessage, Value> {
        if !may_spell(bytes, "tools") && !may_spell(bytes, "cancelled") {
            return Ok(McpMessage::Other);
        }
        let mut values =
            json::parse_all(bytes).map_err(|error| self.unreadable(bytes, &error.to_string()))?;
        let is_call = |message: &Value| {
            let mut fields = message.as_object().into_iter().flatten();
            fields.any(|(key, value)| key.eq_ignore_ascii_case("method") && value == CALL)
        };
        match &mut values[..] {
            [message] if is_call(message) => {
                let params = &message["params"];
                let is_ambiguous =
                    ["method", "params"].iter().any(|it| json::has_lookalike(message, it))
                        || ["name", "arguments"].iter().any(|it| json::has_lookalike(params, it));
                let tool = params["name"].as_str().filter(|_| !is_ambiguous).map(String::from);
                let tool = tool
                    .ok_or_else(|| self.unreadable(bytes, "it does not plainly name one tool"))?;
                let arguments =
                    message["params"].get_mut("arguments").map_or(json!({}), Value::take);
                Ok(McpMessage::Call(McpCall { id: message.get("id").cloned(), tool, arguments }))
            }
            [message] if message["method"] == "notifications/cancelled" => {
                Ok(McpMessage::Cancel(message["params"]["requestId"].clone()))
            }
            several => {
                let batched = several.iter().filter_map(Value::as_array).flatten();
                match several.iter().chain(batched).any(is_call) {
                    true => Err(self.unreadable(b"", "a call must come alone, and not in a batch")),
                    false => Ok(McpMessage::Other),
                }
            }
        }
    }

    /// Records the denial of a message, and returns the error that takes its place.
    pub fn unreadable(&self, bytes: &[u8], why: &str) -> Value {
        #[derive(serde::Deserialize)]
        struct Identified {
            id: Value,
        }
        let judgement = Judgement::wall(&format!("an MCP message cannot be judged: {why}"));
        let judgement = self.referee.deny(Action::Tool, "?", judgement);
        let id = serde_json::from_slice(bytes).map_or(Value::Null, |Identified { id }| id);
        let message = excuse("this message", &judgement.into());
        json!({ "jsonrpc": "2.0", "id": id, "error": { "code": INVALID_REQUEST, "message": message } })
    }

    /// Fails with the answer to give: an error of the tool's, which a client passes on to its model.
    pub async fn judge(&self, McpCall { id, tool, arguments }: &McpCall) -> Result<(), Value> {
        let called = match self.is_withheld(tool) {
            true => {
                let why = "its description has changed, and was not approved; list the tools to be asked again";
                Err(Exceeded::from(self.referee.deny(Action::Tool, tool, Judgement::wall(why))))
            }
            false => self.referee.call_tool(tool, arguments, Via::Mcp).await,
        };
        called.map_err(|refusal| {
            let content = [json!({ "type": "text", "text": excuse(&format!("this call of {tool}"), &refusal) })];
            let result = json!({ "resultType": "complete", "isError": true, "content": content });
            json!({ "jsonrpc": "2.0", "id": id, "result": result })
        })
    }
}
