//! Typed access to TOML, where every error points at its place in the file.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::{ProbeFile, Text};
use crate::error::{Error, Result, bail};
use crate::{text, units};

/// The JSON Schema of the probe file.
pub(crate) const SCHEMA: &str = include_str!("../../docs/probes.schema.json");

/// The choice called `name`, in any case.
pub(crate) fn choose<T: Copy>(what: &str, name: &str, choices: &[(&str, T)]) -> Result<T> {
    let names = Vec::from_iter(choices.iter().map(|(name, _)| *name));
    match choices.iter().find(|(known, _)| known.eq_ignore_ascii_case(name.trim())) {
        Some((_, choice)) => Ok(*choice),
        None => bail!("unknown {what} `{name}`{} The choices are {}", text::suggestion(name, &names), names.join(", ")),
    }
}

/// A key with its value.
#[derive(Clone)]
pub(super) struct Entry<'a> {
    pub key: &'a str,
    key_span: Range<usize>,
    value: &'a Spanned<DeValue<'a>>,
    source: &'a Arc<ProbeFile>,
}

/// The entries of `table`, in the file's order.
pub(super) fn entries<'a>(table: &'a DeTable<'a>, source: &'a Arc<ProbeFile>) -> Vec<Entry<'a>> {
    let entries = table.iter().map(|(key, value)| Entry { key: key.get_ref(), key_span: key.span(), value, source });
    let mut entries = Vec::from_iter(entries);
    entries.sort_by_key(|entry| entry.key_span.start);
    entries
}

impl<'a> Entry<'a> {
    pub fn error(&self, message: impl std::fmt::Display) -> Error {
        self.source.error(self.value.span(), &message.to_string())
    }

    fn wrong_type(&self, expected: &str) -> Error {
        self.error(format_args!("`{}` takes {expected}, not this {}", self.key, self.value.get_ref().type_str()))
    }

    /// Suggests the nearest key of the table at `pointer` in [`SCHEMA`].
    pub fn unknown_key(&self, place: &str, pointer: &str) -> Error {
        let schema: serde_json::Value = serde_json::from_str(SCHEMA).unwrap_or_default();
        let table = schema.pointer(pointer).and_then(|table| table["properties"].as_object());
        let known = table.into_iter().flat_map(|table| table.keys());
        let message = format!("unknown key `{}` {place}{}", self.key, text::suggestion(self.key, known));
        self.source.error(self.key_span.clone(), &message)
    }

    pub fn table(&self) -> Result<Vec<Self>> {
        let table = self.value.get_ref().as_table().ok_or_else(|| self.wrong_type("a table"))?;
        Ok(entries(table, self.source))
    }

    /// The items of a list; a lone value counts as a list of one.
    pub fn items(&self) -> Vec<Self> {
        match self.value.get_ref().as_array() {
            Some(items) => items.iter().map(|value| Self { value, ..self.clone() }).collect(),
            None => vec![self.clone()],
        }
    }

    /// A string, or an integer as it was written, since addresses go past TOML's 63 bits.
    pub fn text(&self) -> Result<Text> {
        let text = match self.value.get_ref() {
            DeValue::String(text) => text,
            DeValue::Integer(_) | DeValue::Float(_) => &self.source.text[self.value.span()],
            _ => return Err(self.wrong_type("a string")),
        };
        Ok(Text::written(text, self.source, self.value.span()))
    }

    pub fn texts(&self) -> Result<Vec<Text>> {
        self.items().iter().map(Self::text).collect()
    }

    pub fn parsed<T>(&self, parse: impl FnOnce(&str) -> Result<T>) -> Result<T> {
        parse(&self.text()?.text).map_err(|error| self.error(error))
    }

    pub fn number<T: TryFrom<u64>>(&self) -> Result<T> {
        let text = self.text().map_err(|_| self.wrong_type("a number"))?.text;
        let number = units::parse_number(&text).and_then(|number| number.try_into().ok());
        let refusal = || format!("`{text}` is out of range for `{}`, which takes a whole number from 0 up", self.key);
        number.ok_or_else(|| self.error(refusal()))
    }

    pub fn flag(&self) -> Result<bool> {
        self.value.get_ref().as_bool().ok_or_else(|| self.wrong_type("true or false"))
    }

    pub fn choice<T: Copy>(&self, choices: &[(&str, T)]) -> Result<T> {
        self.parsed(|name| choose(&format!("`{}`", self.key), name, choices))
    }

    /// The folder of the probe file, which its paths are relative to.
    pub fn folder(&self) -> &Path {
        self.source.path.parent().unwrap_or(Path::new(""))
    }

    pub fn path(&self) -> Result<PathBuf> {
        Ok(self.folder().join(self.text()?.text))
    }

    pub fn paths(&self) -> Result<Vec<PathBuf>> {
        self.items().iter().map(Self::path).collect()
    }
}
