//! Folded stacks: a line for each call path, with its weight.

use std::io::Write;

use crate::error::Result;
use crate::report::profile::{Profile, ROOT};
use crate::text;

impl Profile {
    /// Writes lines such as `main;parse;read 50`, which flame graph tools read.
    pub fn write_folded(&self, out: &mut dyn Write) -> Result<()> {
        let names = Vec::from_iter(self.names.iter().map(|name| text::printable(name).replace(';', ":")));
        let (mut path, mut pending) = (Vec::new(), vec![ROOT]);
        while let Some(index) = pending.pop() {
            let frame = &self.frames[index];
            path.truncate((frame.depth as usize).saturating_sub(1));
            path.push(names[frame.name].as_str());
            if frame.own > 0 {
                writeln!(out, "{} {}", path.join(";"), frame.own)?;
            }
            pending.extend(frame.children.iter().rev());
        }
        Ok(())
    }
}
