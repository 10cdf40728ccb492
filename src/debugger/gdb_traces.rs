//! The packets behind GDB's `record btrace`, in both of its formats.

use std::collections::BTreeMap;

use super::framing::{self, MAX_PACKET};
use super::history::History;
use crate::error::{Result, bail};
use crate::text;

pub(super) const FEATURES: &str = "Qbtrace:bts+;Qbtrace:pt+;Qbtrace:off+;Qbtrace-conf:bts:size+;Qbtrace-conf:pt:size+;\
    qXfer:btrace:read+;qXfer:btrace-conf:read+";
const DEFAULT_SIZE: u64 = 1 << 14;

#[derive(Default)]
pub(super) struct GdbTraces {
    /// By the name of the format.
    sizes: BTreeMap<String, u64>,
    /// That of each traced vCPU.
    formats: BTreeMap<u32, String>,
    /// What GDB is reading, a piece at a time.
    document: String,
}

impl GdbTraces {
    /// `None` if `packet` is not about traces. It is about that of `vcpu`.
    pub fn answer(&mut self, packet: &str, vcpu: u32, history: &mut History<'_>) -> Option<Vec<u8>> {
        let done = |()| b"OK".to_vec();
        let outcome = match Vec::from_iter(packet.splitn(6, [':', '=']))[..] {
            ["Qbtrace", "off"] => history.stop(vcpu).map(|()| _ = self.formats.remove(&vcpu)).map(done),
            ["Qbtrace", format @ ("bts" | "pt")] => {
                history.start(vcpu, self.size(format)).map(|()| _ = self.formats.insert(vcpu, format.into())).map(done)
            }
            ["Qbtrace-conf", format @ ("bts" | "pt"), "size", size] => {
                self.sizes.insert(format.into(), framing::number(size.trim_start_matches("0x"))?);
                Ok(done(()))
            }
            ["qXfer", "btrace-conf", "read", _, range] => self.piece(range, |traces| Ok(traces.configuration(vcpu))),
            ["qXfer", "btrace", "read", part, range] => self.piece(range, |traces| traces.trace(part, vcpu, history)),
            _ => return None,
        };
        Some(outcome.unwrap_or_else(|error| framing::escape(format!("E.{error}").as_bytes())))
    }

    fn size(&self, format: &str) -> u64 {
        self.sizes.get(format).copied().unwrap_or(DEFAULT_SIZE)
    }

    /// The `range` of the document that `make` gives at its start.
    fn piece(&mut self, range: &str, make: impl FnOnce(&Self) -> Result<String>) -> Result<Vec<u8>> {
        let numbers =
            range.split_once(',').and_then(|(offset, length)| framing::number(offset).zip(framing::number(length)));
        let Some((offset, length)) = numbers else { bail!("the packet is malformed") };
        if offset == 0 {
            self.document = make(self)?;
        }
        let rest = self.document.as_bytes().get(offset as usize..).unwrap_or_default();
        let piece = &rest[..rest.len().min(length as usize).min(MAX_PACKET)];
        Ok([if piece.len() < rest.len() { b"m" } else { b"l" }, piece].concat())
    }

    fn configuration(&self, vcpu: u32) -> String {
        let format = self.formats.get(&vcpu).map(|format| format!(r#"<{format} size="{:#x}"/>"#, self.size(format)));
        format!(r#"<btrace-conf version="1.0">{}</btrace-conf>"#, format.unwrap_or_default())
    }

    /// Refused a `delta`, GDB asks for what is `new`, which is all of it or nothing.
    fn trace(&self, part: &str, vcpu: u32, history: &mut History<'_>) -> Result<String> {
        let pc = history.pc(vcpu);
        let content = match (part, self.formats.get(&vcpu).map(String::as_str)) {
            ("new", _) if history.is_known(vcpu) => String::new(),
            ("all" | "new", Some("pt")) => Some(text::hex(&history.read(vcpu)?.packets()))
                .filter(|raw| !raw.is_empty())
                .map(|raw| format!("<pt><raw>{raw}</raw></pt>"))
                .unwrap_or_default(),
            ("all" | "new", _) => {
                // The newest comes first, and is the instruction that has yet to run.
                let blocks = pc.map(|pc| [pc; 2]).into_iter().chain(history.read(vcpu)?.blocks().rev());
                blocks.map(|[first, last]| format!(r#"<block begin="{first}" end="{last}"/>"#)).collect()
            }
            _ => bail!("the trace can be read only whole"),
        };
        Ok(format!(r#"<btrace version="1.0">{content}</btrace>"#))
    }
}
