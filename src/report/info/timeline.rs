//! A recording's timeline, as text or as JSON lines.

use std::io::Write;

use serde_json::json;

use crate::error::Result;
use crate::recording::{Change, Recording, Transition};
use crate::report::render::json::{self, Shown};
use crate::{text, units};

pub(crate) fn write(recording: &Recording, as_json: bool, out: &mut dyn Write) -> Result<()> {
    if as_json {
        return recording.timeline().iter().try_for_each(|entry| json::write_line(out, &object(entry)));
    }
    writeln!(out, "{:>12}  VCPU  CHANGE", "TIME")?;
    for Transition { time_ns, vcpu, change } in recording.timeline() {
        let what = match change {
            Change::Switch { task: Some(task), space } => format!("run     {task}, in {space}"),
            Change::Switch { task: None, space } => format!("run     in {space}"),
            Change::Load(image) => format!("load    {} at {}, {}", image.name, image.base, units::size(image.size)),
            Change::Unload(image) => format!("unload  {}", image.name),
        };
        writeln!(out, "{:>12}  {vcpu:>4}  {}", units::seconds(*time_ns, 6), text::printable(&what))?;
    }
    Ok(())
}

fn object(entry: &Transition) -> serde_json::Value {
    let mut object = json!({"time_ns": entry.time_ns, "vcpu": entry.vcpu});
    match &entry.change {
        Change::Switch { task, space } => {
            (object["change"], object["space"]) = (json!("switch"), json!(Shown(*space)));
            if let Some(task) = task {
                (object["pid"], object["tid"], object["comm"]) = (json!(task.pid), json!(task.tid), json!(task.comm));
            }
        }
        change @ (Change::Load(image) | Change::Unload(image)) => {
            object["change"] = json!(if matches!(change, Change::Load(_)) { "load" } else { "unload" });
            (object["name"], object["base"]) = (json!(image.name), json!(Shown(image.base)));
            object["size"] = json!(image.size);
        }
    }
    object
}
