//! Keeps outside text short and inert wherever it is shown.

/// At most about `limit` bytes of `text`. The middle goes, because causes stand first and results last.
pub fn clip(text: &str, limit: usize) -> String {
    if text.len() <= limit {
        return text.to_owned();
    }
    let head = text.floor_char_boundary(limit / 3);
    let tail = text.ceil_char_boundary(text.len() - (limit - head));
    format!("{}\n[… {} bytes left out …]\n{}", &text[..head], tail - head, &text[tail..])
}

/// `text` on one line of at most `limit` characters.
pub fn line(text: &str, limit: usize) -> String {
    let joined = printable(text).split_whitespace().collect::<Vec<_>>().join(" ");
    match joined.char_indices().nth(limit) {
        Some((end, _)) => format!("{}…", &joined[..end]),
        None => joined,
    }
}

/// `text` without the control characters that would drive a terminal or be refused by Postgres.
pub fn printable(text: &str) -> String {
    if text.bytes().all(|byte| matches!(byte, b' '..=b'~' | b'\n' | b'\t')) {
        return text.to_owned();
    }
    let mut pieces = text.split("\x1b[");
    let first = pieces.next();
    // What is left of a colour code would only be noise.
    let rest = pieces
        .map(|it| it.trim_start_matches(|c: char| c.is_ascii_digit() || c == ';').strip_prefix('m').unwrap_or(it));
    first.into_iter().chain(rest).flat_map(str::chars).filter(|c| !c.is_control() || matches!(c, '\n' | '\t')).collect()
}

/// `text` in a Markdown code fence that nothing inside it can close.
pub fn fenced(text: &str) -> String {
    let longest = text.split(|c| c != '`').map(str::len).max().unwrap_or(0);
    let fence = "`".repeat(longest.max(2) + 1);
    format!("{fence}\n{}\n{fence}", text.trim_end())
}

/// Lower-case ASCII words joined by hyphens: safe in a branch name, a path and a command.
pub fn slug(text: &str) -> String {
    let lower = text.to_lowercase().replace('ä', "ae").replace('ö', "oe").replace('ü', "ue").replace('ß', "ss");
    let words: Vec<_> = lower.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty()).collect();
    let slug = words.join("-");
    slug[..slug.len().min(60)].trim_end_matches('-').to_owned()
}

/// Advice for someone who wrote `word` where only one of `known` can stand.
pub fn suggest<'a>(word: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    let known: Vec<_> = known.into_iter().collect();
    let nearest = known.iter().map(|name| (strsim::damerau_levenshtein(word, name), name)).min();
    match nearest {
        Some((distance, name)) if distance <= 1 + word.len() / 4 => format!("did you mean `{name}`?"),
        Some(_) if known.len() > 20 => format!("use one of `{}`, …", known[..20].join("`, `")),
        Some(_) => format!("use one of `{}`", known.join("`, `")),
        None => "there is none to choose from".to_owned(),
    }
}

/// The same text however Windows saved it.
pub fn normalised(text: &str) -> String {
    text.trim_start_matches('\u{feff}').replace("\r\n", "\n")
}

/// Starts the name of every simulated project and feature. No slug can.
pub const SIMULATED: &str = "sim_";

pub fn unmarked(name: &str) -> &str {
    name.strip_prefix(SIMULATED).unwrap_or(name)
}

/// Clients' and labels' names are the same in any case.
pub fn is_same_name(a: &str, b: &str) -> bool {
    a.to_lowercase() == b.to_lowercase()
}

/// The innermost error of a request. The outer ones repeat the address, which may be a secret.
pub fn root_cause(error: &dyn std::error::Error) -> String {
    let causes = std::iter::successors(error.source(), |&cause| cause.source());
    causes.last().map_or("the request failed".to_owned(), ToString::to_string)
}

/// A setting that is one text, or a list of them.
#[derive(Clone, Debug, Default, serde::Deserialize, schemars::JsonSchema)]
#[serde(try_from = "toml::Value")]
#[schemars(try_from = "Vec<String>", title = "text or list", extend("type" = ["string", "array"]))]
pub struct Texts(Vec<String>);

impl TryFrom<toml::Value> for Texts {
    type Error = &'static str;

    fn try_from(value: toml::Value) -> Result<Self, Self::Error> {
        let list = if value.is_str() { vec![value].into() } else { value };
        list.try_into().map(Self).map_err(|_| "write a text in quotes, or a list of them")
    }
}

impl std::ops::Deref for Texts {
    type Target = [String];

    fn deref(&self) -> &[String] {
        &self.0
    }
}
