//! A branch trace's packets and sideband records, as they are.

use std::io::Write;

use serde_json::{Map, Value, json};

use super::{Listing, Style};
use crate::error::Result;
use crate::pt::input::Token;
use crate::pt::{SidebandEvent, Space};
use crate::report::filter::Matcher;
use crate::report::render::json;
use crate::text::printable;
use crate::units;

type Fields = Vec<(&'static str, Value)>;

fn hex(number: u64) -> Value {
    format!("{number:#x}").into()
}

impl Listing<'_> {
    /// The first `limit` packets, one stream after the other.
    pub fn write_packets(&self, limit: usize, out: &mut dyn Write) -> Result<()> {
        let (trace, matcher) = (self.recording.branch_trace()?, Matcher::new(self.recording, &self.filter)?);
        let tokens = trace.streams().filter(|stream| matcher.may_include_vcpu(stream.vcpu())).flat_map(|stream| {
            let mut input = stream.packets();
            std::iter::from_fn(move || input.next().map(|token| (stream.vcpu(), token)))
        });
        for (vcpu, (offset, token)) in tokens.take(limit) {
            let (name, fields) = match token {
                Token::Packet(packet) => packet.describe(),
                Token::Bad => ("(bad packet)", Vec::new()),
                Token::Gap => ("(lost trace)", Vec::new()),
            };
            let fields = fields.into_iter().map(|(key, value)| (key, hex(value))).collect();
            let head = json!({"vcpu": vcpu, "offset": offset, "packet": name});
            self.write_line(&format!("{vcpu:>4}  {offset:08x}  {name:<9}"), head, fields, out)?;
        }
        Ok(())
    }

    /// The first `limit` sideband records.
    pub fn write_sideband(&self, limit: usize, out: &mut dyn Write) -> Result<()> {
        let trace = self.recording.branch_trace()?;
        let log = &trace.spaces.log;
        for record in log.records.iter().take(limit) {
            let (name, fields): (_, Fields) = match record.event {
                SidebandEvent::Map { space, start, size, code, offset } => {
                    let owner = match space {
                        Space::Shared => None,
                        Space::Paging(root) => Some(("cr3", hex(root.0))),
                        Space::Process(pid) => Some(("pid", pid.into())),
                    };
                    let place = [("start", hex(start.0)), ("size", hex(size)), ("offset", hex(offset))];
                    let file = ("file", log.sections.get(&code).map(|section| section.name.as_str()).into());
                    ("map", owner.into_iter().chain(place).chain([file]).collect())
                }
                SidebandEvent::Fork { pid, parent } => ("fork", vec![("pid", pid.into()), ("parent", parent.into())]),
                SidebandEvent::Exec { pid, ref name } => {
                    ("exec", vec![("pid", pid.into()), ("name", name.as_str().into())])
                }
                SidebandEvent::Switch { vcpu, pid, tid } => {
                    ("switch", vec![("vcpu", vcpu.into()), ("pid", pid.into()), ("tid", tid.into())])
                }
                SidebandEvent::Lost => ("lost", Vec::new()),
                SidebandEvent::Probed(addr) => ("probed", vec![("addr", hex(addr.0))]),
            };
            let head = json!({"time_ns": record.time_ns, "event": name});
            self.write_line(&format!("{:>11}  {name:<6}", units::seconds(record.time_ns, 9)), head, fields, out)?;
        }
        Ok(())
    }

    fn write_line(&self, start: &str, head: Value, fields: Fields, out: &mut dyn Write) -> Result<()> {
        if self.style == Style::Jsonl {
            let head = head.as_object().cloned().unwrap_or_default().into_iter();
            return json::write_line(
                out,
                &Map::from_iter(head.chain(fields.into_iter().map(|(key, value)| (key.into(), value)))),
            );
        }
        let field = |(key, value): &(_, Value)| {
            format!(" {key}={}", value.as_str().map_or_else(|| value.to_string(), Into::into))
        };
        Ok(writeln!(
            out,
            "{}",
            printable(&format!("{start} {}", String::from_iter(fields.iter().map(field)))).trim_end()
        )?)
    }
}
