//! Reads a Markdown spec, in English or German: its title, status and criteria.
//!
//! Criteria are found by their section, not by their wording. Lines are scanned rather than parsed as CommonMark,
//! which would swallow a list that follows a bold label without a blank line.

use std::collections::{HashMap, HashSet};

use nachtwerk_core::artifact::{Criterion, Spec};

pub const MAX_SIZE: usize = 2 << 20;

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Error {
    #[error("it is larger than {} MiB; split it into several specs", MAX_SIZE >> 20)]
    TooLarge,
    #[error(
        "it has no criteria; add a section `## Acceptance criteria` or `## Akzeptanzkriterien` with items such as \
         `- AC-1: …`"
    )]
    NoSection,
    #[error("line {0}: this section lists no criteria; add items such as `- AC-1: …` or `1. …`")]
    EmptySection(usize),
    #[error("line {line}: the id `{id}` was already used on line {first}; give each criterion its own")]
    RepeatedId { id: String, line: usize, first: usize },
    #[error("line {line}: `{id}` stands outside the section of criteria; move it there, or take its id away")]
    Stray { id: String, line: usize },
    #[error("line {0}: this criterion has no text; write it or remove the item")]
    EmptyCriterion(usize),
}

pattern!(HEADING = r"^ {0,3}(#{1,6})(?:\s+|$)(.*?)[\s#]*$");
pattern!(LABEL = r"^(?:\*\*([^*]+)\*\*\s*:?|__([^_]+)__\s*:?|([^-*+|>0-9\s][^:]{0,40}):)\s*$");
pattern!(ITEM = r"^(\s*)(?:[-*+•]|([0-9]{1,4})[.)])(?:\s+|$)(?:\[[ xX]?\]\s*)?(.*)$");
pattern!(
    ID = r"^[*_`\[(]*(#[0-9]+|[A-Za-z]{1,6}[- ]?[0-9]+(?:[.-][0-9]+)*[a-z]?)([*_`\])]*)(\s*[:.)—–|][*_]*(?:\s+|$)|\s+-\s+|\s+|$)(.*)$"
);
pattern!(STATUS = r"(?i-u)^[#*_>\t -]*status[*_\t ]*:[*_\t ]*");

const SECTIONS: [&str; 5] =
    ["acceptancecriteri", "acceptancescenario", "akzeptanzkriteri", "abnahmekriteri", "annahmekriteri"];
/// Groups that people put inside the section, whose items are not to be built.
const ASIDES: [&str; 13] = [
    "outofscope",
    "notinscope",
    "nongoal",
    "notes",
    "openquestion",
    "definitionofdone",
    "nichtimumfang",
    "nichtimscope",
    "nichtziel",
    "abgrenzung",
    "hinweis",
    "anmerkung",
    "offenefrage",
];
/// The level of a label such as `**Acceptance criteria**`, below all real headings.
const LABEL_LEVEL: usize = 7;

struct Line {
    number: usize,
    text: String,
    /// Its level and words, if the line opens a section.
    heading: Option<(usize, String)>,
    code: bool,
}

struct Item {
    line: usize,
    written: Option<String>,
    number: Option<String>,
    section: usize,
    text: String,
}

/// `name` is the title if the text has none.
pub fn read(text: &str, name: &str) -> Result<Spec, Error> {
    if text.len() > MAX_SIZE {
        return Err(Error::TooLarge);
    }
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
    let lines = scan(&text);
    let headings = || lines.iter().enumerate().filter_map(|(i, line)| Some((i, line.heading.as_ref()?)));
    // A title such as "Export acceptance criteria" only mentions them, and is a last resort.
    let named = |fit| headings().filter(move |(_, (_, words))| names_section(words) == Some(fit)).collect::<Vec<_>>();
    let sections =
        Some(named(Fit::Starts)).filter(|sections| !sections.is_empty()).unwrap_or_else(|| named(Fit::Mentions));
    let &(first, &(level, _)) = sections.first().ok_or(Error::NoSection)?;
    // Nested sections repeat once per story. A top-level one that comes after other matter is a test report.
    let is_other = |(i, (depth, words)): &(usize, &(usize, String))| {
        *i > first && *depth <= level && names_section(words).is_none()
    };
    let end = headings().find(is_other).filter(|_| level <= 2).map_or(lines.len(), |(i, _)| i);
    let counted = sections.iter().filter(|(i, heading)| *i < end && heading.0 == level);
    let items: Vec<_> = counted.zip(1..).flat_map(|((i, _), n)| items(&lines[i + 1..], level, n)).collect();
    if items.is_empty() {
        return Err(Error::EmptySection(lines[first].number));
    }
    let criteria = identify(items)?;
    refuse_strays(&lines, &criteria)?;
    let title =
        headings().find(|(_, (level, words))| *level == 1 && !words.is_empty()).map(|(_, (_, words))| words.as_str());
    Ok(Spec {
        title: nachtwerk_core::text::line(title.unwrap_or(name), 200),
        status: status(&lines[..first]),
        criteria,
        text,
        part_of: None,
    })
}

#[derive(Clone, Copy, PartialEq)]
enum Fit {
    Starts,
    Mentions,
}

fn letters(words: &str) -> String {
    words.to_lowercase().chars().filter(|c| c.is_alphabetic()).collect()
}

fn names_section(words: &str) -> Option<Fit> {
    let letters = letters(words);
    if SECTIONS.iter().any(|name| letters.starts_with(name)) {
        return Some(Fit::Starts);
    }
    (SECTIONS.iter().any(|name| letters.contains(name)) || matches!(letters.as_str(), "criteria" | "kriterien"))
        .then_some(Fit::Mentions)
}

fn names_aside(words: &str) -> bool {
    let letters = letters(words);
    // "Notes" is an aside; "Notes export" is a feature.
    ASIDES.iter().any(|name| letters.strip_prefix(name).is_some_and(|rest| rest.len() <= 2 || name.len() > 9))
}

/// An item such as `- AC-3: …` that was not read as a criterion would go unbuilt without anyone noticing.
fn refuse_strays(lines: &[Line], criteria: &[Criterion]) -> Result<(), Error> {
    let known: HashSet<_> = criteria.iter().map(|criterion| criterion.id.to_lowercase()).collect();
    let has_written_ids = known.iter().any(|id| is_usual_id(id));
    let stray = |line: &Line| {
        let item = ITEM.captures(&line.text).filter(|item| item[1].is_empty())?;
        let (id, _) = written_id(&item[3]).filter(|(id, _)| is_usual_id(id) && !known.contains(&id.to_lowercase()))?;
        Some(Error::Stray { id, line: line.number })
    };
    lines.iter().filter(|line| has_written_ids && !line.code).find_map(stray).map_or(Ok(()), Err)
}

fn is_usual_id(id: &str) -> bool {
    ["ac", "ak"].contains(&id.to_lowercase().trim_end_matches(|c: char| !c.is_alphabetic()))
}

/// The lines without HTML comments, with headings and fenced code marked.
fn scan(text: &str) -> Vec<Line> {
    let mut lines: Vec<Line> = Vec::new();
    let (mut fence, mut in_comment) = (None::<&str>, false);
    let front_matter = text.strip_prefix("---\n").and_then(|rest| rest.lines().position(|line| line == "---"));
    for (number, raw) in (1..).zip(text.lines()) {
        let trimmed = raw.trim();
        // A fence can open on an item's own line, which then still starts the item.
        if let Some(item) = ITEM.captures(raw).filter(|_| fence.is_none() && !in_comment) {
            fence = item.get(3).and_then(|rest| opening_fence(rest.as_str()));
            if fence.is_some() {
                lines.push(Line { number, text: raw.to_owned(), heading: None, code: false });
                continue;
            }
        }
        let opens = opening_fence(trimmed).filter(|_| !in_comment);
        if fence.is_some() || opens.is_some() {
            fence = fence.map_or(opens, |open| (opens != Some(trimmed) || !trimmed.starts_with(open)).then_some(open));
            lines.push(Line { number, text: raw.to_owned(), heading: None, code: true });
            continue;
        }
        let text = uncomment(raw, &mut in_comment).replace('\t', "    ").replace('\u{a0}', " ");
        let underline =
            trimmed.len() >= 3 && (trimmed.bytes().all(|b| b == b'=') || trimmed.bytes().all(|b| b == b'-'));
        if underline {
            let alone = lines.iter().nth_back(1).is_none_or(|line| line.text.trim().is_empty());
            let above = lines
                .last_mut()
                .filter(|line| !line.code && !line.text.trim().is_empty() && !ITEM.is_match(&line.text));
            if let Some(above) = above.filter(|_| alone && front_matter.is_none_or(|end| number > end + 2)) {
                above
                    .heading
                    .get_or_insert((if trimmed.starts_with('=') { 1 } else { 2 }, above.text.trim().to_owned()));
            }
            lines.push(Line { number, text: String::new(), heading: None, code: false });
            continue;
        }
        let heading = HEADING.captures(&text).map(|found| (found[1].len(), found[2].to_owned())).or_else(|| {
            let words =
                LABEL.captures(&text)?.iter().skip(1).flatten().next()?.as_str().trim_end_matches(':').to_owned();
            (text.starts_with(['*', '_']) || names_section(&words).is_some() || names_aside(&words))
                .then_some((LABEL_LEVEL, words))
        });
        lines.push(Line { number, text, heading, code: false });
    }
    lines
}

fn opening_fence(text: &str) -> Option<&str> {
    let (marks, rest) = text.split_at(text.len() - text.trim_start_matches(['`', '~']).len());
    (marks.len() >= 3 && !rest.contains('`')).then_some(marks)
}

/// Only a comment that starts a line can go on past its end.
fn uncomment(mut rest: &str, in_comment: &mut bool) -> String {
    let mut kept = String::new();
    let mut in_code = false;
    let closable = rest.rfind("-->").map_or(usize::MAX, |at| rest.len() - at);
    let rest_closes = |after: &str| after.len() >= closable;
    while let Some((before, after)) = rest.split_once(if *in_comment { "-->" } else { "<!--" }) {
        if !*in_comment {
            kept.push_str(before);
            in_code ^= before.matches('`').count() % 2 == 1;
        }
        if in_code || (!*in_comment && !kept.trim().is_empty() && !rest_closes(after)) {
            kept.push_str("<!--");
        } else {
            *in_comment = !*in_comment;
        }
        rest = after;
    }
    if *in_comment { kept } else { kept + rest }
}

/// Splits `AC-1: text` into id and text. A word such as `UTF-8` or `HTTP 404` that merely opens a sentence is no id.
fn written_id(text: &str) -> Option<(String, String)> {
    let found = ID.captures(text.trim())?;
    let id = &found[1];
    let usual = id.starts_with('#') || is_usual_id(id);
    let set_apart = !found[3].trim().is_empty() || found[2].contains(['*', ']']);
    (usual || (set_apart && !id.contains(' '))).then(|| (id.replace(' ', "-"), found[4].trim().to_owned()))
}

/// The criteria of one section. Whatever is nested under a criterion, or continues it, belongs to its text.
fn items(lines: &[Line], level: usize, section: usize) -> Vec<Item> {
    let mut items: Vec<Item> = Vec::new();
    // The indentation of the open list item; None after a heading or paragraph with an id, which owns all below it.
    let mut open: Option<Option<usize>> = None;
    let (mut after_blank, mut aside) = (false, false);
    for (i, line) in lines.iter().enumerate() {
        let text = line.text.trim();
        if text.is_empty() {
            after_blank = true;
            continue;
        }
        let indent = line.text.len() - line.text.trim_start().len();
        let nested = open.is_some_and(|open| open.is_none_or(|open| indent > open + 1));
        let new = |(written, text), number| Item { line: line.number, written, number, section, text };
        let split = |text: &str| written_id(text).map_or((None, text.to_owned()), |(id, text)| (Some(id), text));
        let started = if line.code || (aside && line.heading.is_none()) {
            None
        } else if let Some((depth, words)) = &line.heading {
            let is_scenario =
                ["scenario", "szenario"].iter().any(|word| words.to_lowercase().split([' ', ':']).next() == Some(word));
            let id = (is_scenario || written_id(words).is_some()).then(|| split(words));
            aside = names_aside(words);
            // Under a label, another label is a group of the same section if numbered criteria follow it.
            let goes_on = || {
                let next = lines[i + 1..].iter().find(|line| !line.text.trim().is_empty());
                next.and_then(|next| ITEM.captures(&next.text)).is_some_and(|item| {
                    written_id(&item[3]).is_some_and(|(id, _)| is_usual_id(&id))
                        || item.get(2).is_some_and(|n| n.as_str() != "1")
                })
            };
            if *depth <= level
                && (*depth < LABEL_LEVEL || names_section(words).is_some() || (id.is_none() && !goes_on()))
            {
                break;
            }
            if id.is_none() && (*depth < LABEL_LEVEL || aside || open != Some(None)) {
                open = None;
            }
            id.map(|id| (new(id, None), None))
        } else if let Some(found) = ITEM.captures(&line.text) {
            let item = new(split(&found[3]), found.get(2).map(|number| number.as_str().to_owned()));
            (!nested || (open == Some(None) && item.written.is_some())).then_some((item, Some(indent)))
        } else if let Some(row) = text.strip_prefix('|').filter(|_| !nested) {
            let is_rule = |text: &str| text.contains('-') && text.chars().all(|c| "|-: ".contains(c));
            if is_rule(row) || lines.get(i + 1).is_some_and(|next| is_rule(&next.text)) {
                continue;
            }
            let row = row.trim_end_matches('|').trim();
            let numbered = row.split_once('|').filter(|(cell, _)| cell.trim().parse::<u16>().is_ok());
            let (number, row) = numbered.map_or((None, row), |(n, rest)| (Some(n.trim().to_owned()), rest.trim()));
            Some((new(split(row), number), Some(indent)))
        } else {
            written_id(text).filter(|_| indent < 2).map(|(id, text)| (new((Some(id), text), None), None))
        };
        if let Some((item, indent)) = started {
            items.push(item);
            open = Some(indent);
        } else if let Some(item) = items.last_mut().filter(|_| nested || (open.is_some() && !after_blank)) {
            item.text.push(if line.code || ITEM.is_match(text) { '\n' } else { ' ' });
            item.text.push_str(text);
        } else if !line.code {
            open = None;
        }
        after_blank = false;
    }
    items
}

/// Keeps written ids, then list numbers where they are unique, and counts the rest.
fn identify(mut items: Vec<Item>) -> Result<Vec<Criterion>, Error> {
    // Among items without ids, something like `SHA-256:` is a word of the sentence.
    if items.iter().any(|item| item.written.is_none()) {
        for item in &mut items {
            if let Some(word) = item.written.take_if(|id| !is_usual_id(id) && !id.starts_with('#')) {
                item.text = format!("{word}: {}", item.text);
            }
        }
    }
    let several = items.last().is_some_and(|item| item.section > 1);
    let numbers: HashSet<_> = items.iter().map(|item| &item.number).collect();
    let numbers_are_ids = numbers.len() == items.len() && !numbers.contains(&None);
    let mut seen = HashMap::new();
    let (mut section, mut position) = (1, 0);
    let mut criteria = Vec::new();
    for item in items {
        (section, position) = (item.section, if item.section == section { position + 1 } else { 1 });
        let counted = if several { format!("{section}.{position}") } else { position.to_string() };
        let id = item.written.or(item.number.filter(|_| numbers_are_ids)).unwrap_or(counted);
        if let Some(first) = seen.insert(id.to_lowercase(), item.line) {
            return Err(Error::RepeatedId { id, line: item.line, first });
        }
        if item.text.trim().is_empty() {
            return Err(Error::EmptyCriterion(item.line));
        }
        criteria.push(Criterion { id, text: item.text.trim().to_owned() });
    }
    Ok(criteria)
}

/// `Status: X` in any emphasis, or the line below a heading `Status`.
fn status(lines: &[Line]) -> Option<String> {
    let mut lines = lines.iter().filter(|line| !line.code && !line.text.trim().is_empty());
    while let Some(line) = lines.next() {
        let alone = line.heading.as_ref().is_some_and(|(_, words)| words.eq_ignore_ascii_case("status"));
        let value = match STATUS.find(&line.text) {
            _ if alone => {
                lines.next().filter(|next| next.heading.as_ref().is_none_or(|h| h.0 == LABEL_LEVEL))?.text.as_str()
            }
            Some(label) => &line.text[label.end()..],
            None => continue,
        };
        return Some(value.trim_matches(|c: char| c.is_whitespace() || "*_`\"'".contains(c)).to_owned())
            .filter(|v| !v.is_empty());
    }
    None
}
