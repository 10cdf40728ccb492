//! `guestflow calls`.

use super::filters::{Input, explain_if_unmatched};
use super::{open, print};
use crate::error::Result;
use crate::report::{CallTree, Filter};

const EXAMPLES: &str = "Examples:
  guestflow calls trace.gflow --depth 2
  guestflow calls trace.gflow --function 'heap_*' --where 'duration_ns > 1ms'";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Args {
    /// Show only this many levels
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    depth: Option<u32>,
    /// Show only the calls of these functions, and what they call: a name, a glob, a file:line or an address
    #[arg(long, value_name = "GLOB")]
    function: Option<String>,
    /// Show durations without guestflow's own cost
    #[arg(long)]
    net: bool,
    #[command(flatten)]
    input: Input,
}

impl Args {
    pub fn run(self) -> Result<u8> {
        let (recording, filter) = (open::for_calls(&self.input.recording)?, Filter::from(self.input.filters));
        let tree = self.depth.into_iter().fold(CallTree::new(filter.clone()), CallTree::depth);
        let tree = self.function.into_iter().fold(tree, CallTree::function).within(print::width());
        let tree = if self.net { tree.net() } else { tree };
        print::to_stdout(|out| {
            if tree.write(&recording, out)? == 0 && !explain_if_unmatched(&recording, &filter)? {
                print::say("there are no calls to show; a probe with `when = \"call\"` records them");
            }
            Ok(())
        })
    }
}
