//! What a request to a host of models is, going by its path. Providers serve each other's formats
//! too, and gateways put prefixes before them.

use super::Dialect;
use super::anthropic::Messages;
use super::chat::Chat;
use super::gemini::Gemini;
use super::responses::Responses;

/// The ends of the paths that take a body, and cost no tokens.
const FREE: [&str; 6] = [
    "/messages/count_tokens",
    "/responses/input_tokens",
    ":countTokens",
    "/moderations",
    "/files",
    "/api/show",
];

pub enum Route {
    Call(Endpoint),
    Free,
    /// It may run a model in a way that cannot be counted.
    Unknown,
}

pub struct Endpoint {
    pub(super) dialect: &'static dyn Dialect,
    /// The model that the path names, if any.
    pub(super) model: Option<String>,
    /// Not so for embeddings.
    pub(super) generates: bool,
}

impl Route {
    /// `only_fetches`: whether the request has a harmless method, no body and no upgrade.
    pub fn of(path: &str, only_fetches: bool) -> Route {
        // Any other could be a different path to the server.
        let is_plain = path.bytes().all(|it| it.is_ascii_alphanumeric() || b"/-_.:@".contains(&it))
            && !path.split('/').any(|it| it == "." || it == "..");
        let after = |marker| path.rsplit_once(marker).map(|(_, rest)| rest);
        let ends = |end| is_plain && path.ends_with(end);
        let deployment = after("/deployments/").and_then(|rest| rest.split('/').next());
        let named = after("/models/").and_then(|rest| rest.rsplit_once(':')).filter(|_| is_plain);
        let (dialect, model, generates): (&dyn Dialect, _, _) = match named {
            Some((model, "generateContent" | "streamGenerateContent")) => {
                (&Gemini, Some(model), true)
            }
            Some((model, "embedContent" | "batchEmbedContents")) => (&Gemini, Some(model), false),
            _ if only_fetches || FREE.into_iter().any(ends) => return Route::Free,
            _ if ends("/v1/messages") => (&Messages, None, true),
            _ if ends("/completions") => (&Chat, deployment, true),
            _ if ends("/embeddings") => (&Chat, deployment, false),
            _ if ends("/responses") || ends("/responses/compact") => (&Responses, deployment, true),
            _ => return Route::Unknown,
        };
        Route::Call(Endpoint { dialect, model: model.map(String::from), generates })
    }
}
