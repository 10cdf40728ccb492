//! The guest's screen.

use std::path::Path;

use super::Tracer;
use crate::config::ScreenFormat;
use crate::error::{Result, bail};
use crate::files;

impl Tracer {
    /// What the screen shows, if the machine has one and it is in a text mode.
    pub fn screen_text(&self) -> Option<String> {
        let vm = &self.session.vm;
        vm.devices.display.as_ref()?.text(&*vm.ram)
    }

    pub(super) fn save_screen(&self, path: &Path) -> Result<()> {
        let vm = &self.session.vm;
        let Some(screen) = vm.devices.display.as_ref().and_then(|display| display.screen(&*vm.ram)) else {
            bail!("it is in a planar graphics mode, which cannot be shown")
        };
        match (ScreenFormat::of(path), screen.text()) {
            (Some(ScreenFormat::Text), Some(text)) => {
                files::write_whole(path, |out| Ok(out.write_all(text.as_bytes())?))
            }
            (Some(ScreenFormat::Text), None) => bail!("it shows graphics; save it as .png"),
            _ => files::write_whole(path, |out| screen.write_png(out)),
        }
    }
}
