//! Streams XML as tags and text. Nothing is expanded or fetched, and raw control characters, which Node and Jest
//! write, do no harm.

use quick_xml::events::{BytesStart, Event};
use quick_xml::{Reader, escape};

use super::Error;

const MAX_DEPTH: usize = 200;

pub enum Part<'a> {
    Open(&'a str, Attributes<'a>),
    Close(&'a str),
    Text(&'a str),
}

pub struct Attributes<'a>(&'a BytesStart<'a>);

impl Attributes<'_> {
    /// Empty if it is missing.
    pub fn get(&self, name: &str) -> String {
        let found = self.0.attributes().with_checks(false).flatten().find(|attribute| attribute.key.as_ref() == name);
        found
            .map(|found| escape::unescape(&found.value).map_or(found.value.to_string(), Into::into))
            .unwrap_or_default()
    }
}

/// `roots` are the names that the outermost element can have, and `format` is what it then is.
pub fn walk(text: &str, roots: &[&str], format: &'static str, mut visit: impl FnMut(Part)) -> Result<(), Error> {
    let mut reader = Reader::from_str(text);
    reader.config_mut().expand_empty_elements = true;
    let (mut depth, mut has_root) = (0, false);
    loop {
        match reader.read_event().map_err(|error| Error::Damaged(error.to_string()))? {
            Event::Start(tag) if depth == 0 && !roots.contains(&tag.name().as_ref()) => {
                return Err(Error::Unknown(format));
            }
            Event::Start(_) if depth == MAX_DEPTH => {
                return Err(Error::Damaged(format!("nested over {MAX_DEPTH} deep")));
            }
            Event::Start(tag) => {
                (depth, has_root) = (depth + 1, true);
                visit(Part::Open(tag.name().as_ref(), Attributes(&tag)));
            }
            Event::End(tag) => {
                depth -= 1;
                visit(Part::Close(tag.name().as_ref()));
            }
            Event::Text(text) => visit(Part::Text(&text)),
            Event::CData(text) => visit(Part::Text(&text)),
            Event::GeneralRef(name) => {
                visit(Part::Text(&escape::unescape(&format!("&{};", &*name)).unwrap_or_default()))
            }
            Event::Eof if has_root && depth == 0 => return Ok(()),
            Event::Eof => return Err(Error::Damaged("it ends inside an element".into())),
            _ => {}
        }
    }
}
