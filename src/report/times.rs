//! A call's time with and without the tracer's.

use crate::recording::Row;
use crate::units;

/// What to say if a net time [is in doubt](is_in_doubt).
pub(super) const DOUBT: &str =
    "guestflow's own cost is too large for the rest to mean anything; probe fewer calls, or use --sample";

/// Of one call or of many. A self time is a difference of estimates, and so may be below zero.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Times {
    gross: i64,
    net: i64,
    /// By how much `net` may be off.
    margin: i64,
}

impl Times {
    /// Those of a return.
    pub fn of(row: &Row) -> Option<Self> {
        let [gross, net, margin] =
            [row.duration_ns()?, row.net_ns()?, row.margin_ns()?].map(|ns| ns.min(i64::MAX as u64) as i64);
        Some(Self { gross, net, margin })
    }

    pub fn add(&mut self, other: Self) {
        self.gross = self.gross.saturating_add(other.gross);
        self.net = self.net.saturating_add(other.net);
        self.margin = self.margin.saturating_add(other.margin);
    }

    pub fn without(self, part: Self) -> Self {
        let gross = self.gross.saturating_sub(part.gross).max(0);
        Self { gross, net: self.net.saturating_sub(part.net), margin: self.margin.saturating_sub(part.margin) }
    }

    pub fn gross_ns(self) -> u64 {
        self.gross as u64
    }

    pub fn net_ns(self) -> u64 {
        self.net.clamp(0, self.gross) as u64
    }

    pub fn signed_net_ns(self) -> i64 {
        self.net
    }

    pub fn margin_ns(self) -> u64 {
        self.margin.max(0) as u64
    }

    pub fn is_in_doubt(self) -> bool {
        is_in_doubt(self.net_ns(), self.margin_ns())
    }
}

/// Whether a net time means nothing beside its margin.
pub(super) fn is_in_doubt(net_ns: u64, margin_ns: u64) -> bool {
    margin_ns > net_ns
}

/// A net time, with `?` after one that is in doubt.
pub(super) fn show_net(net_ns: u64, margin_ns: u64) -> String {
    units::duration(net_ns) + if is_in_doubt(net_ns, margin_ns) { "?" } else { "" }
}
