//! The events of the machine that a probe can name, and the values that each brings.

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Source {
    Port,
    Mmio,
    Msr,
    Exception,
    Interrupt,
    SystemCall,
    Console,
}

/// One value of an event.
#[derive(Clone, Copy)]
pub(super) struct Field {
    pub name: &'static str,
    pub is_text: bool,
    /// It applies to only some of the events.
    pub is_optional: bool,
}

const fn number(name: &'static str) -> Field {
    Field { name, is_text: false, is_optional: false }
}

const fn text(name: &'static str) -> Field {
    Field { is_text: true, ..number(name) }
}

const fn optional(field: Field) -> Field {
    Field { is_optional: true, ..field }
}

const fn of_access(place: &'static str) -> [Field; 5] {
    [number(place), number("size"), number("value"), number("write"), optional(text("device"))]
}

/// The last is known only at its return.
const SYSTEM_CALL: [Field; 3] = [number("number"), optional(text("name")), number("retval")];

impl Source {
    pub(super) const NAMES: &[(&str, Self)] = &[
        ("io", Self::Port),
        ("mmio", Self::Mmio),
        ("msr", Self::Msr),
        ("exception", Self::Exception),
        ("interrupt", Self::Interrupt),
        ("syscall", Self::SystemCall),
        ("console", Self::Console),
    ];

    pub(super) fn named(name: &str) -> Option<Self> {
        Self::NAMES.iter().find(|(known, _)| known.eq_ignore_ascii_case(name)).map(|(_, source)| *source)
    }

    pub fn name(self) -> &'static str {
        Self::NAMES.iter().find(|(_, source)| *source == self).map_or("", |(name, _)| name)
    }

    /// Whether KVM reports it, so that it needs no trap.
    pub fn has_own_exit(self) -> bool {
        matches!(self, Self::Port | Self::Mmio | Self::Msr | Self::Console)
    }

    /// In the order in which a hit has them.
    pub(super) fn fields(self, is_return: bool) -> Vec<Field> {
        match self {
            Self::Port => of_access("port").into(),
            Self::Mmio => of_access("address").into(),
            Self::Msr => vec![number("msr"), optional(text("name")), number("value"), number("write")],
            Self::Exception | Self::Interrupt => {
                vec![number("vector"), optional(text("name")), optional(number("error_code")), optional(number("cr2"))]
            }
            Self::SystemCall => SYSTEM_CALL[..2 + usize::from(is_return)].into(),
            Self::Console => vec![text("line")],
        }
    }
}

/// Of an access to watched memory. The last is no part of its record.
pub(super) const WATCH_FIELDS: [Field; 4] =
    [number("address"), number("size"), optional(text("device")), number("changed")];
