//! Parsing, with C's operators and precedence.

use std::ops::Range;

use super::{Binary, Unary};
use crate::units;
use crate::value::Value;

const MAX_LENGTH: usize = 4096;
const MAX_DEPTH: usize = 128;

/// What is wrong with an expression, and where in its text.
#[derive(Debug)]
pub(crate) struct Mistake {
    pub message: String,
    pub span: Range<usize>,
}

/// Each operator with its precedence; one that starts with another comes first.
const OPERATORS: [(&str, Binary, u8); 18] = [
    ("||", Binary::Or, 1),
    ("&&", Binary::And, 2),
    ("|", Binary::BitOr, 3),
    ("^", Binary::BitXor, 4),
    ("&", Binary::BitAnd, 5),
    ("==", Binary::Equal, 6),
    ("!=", Binary::NotEqual, 6),
    ("<<", Binary::ShiftLeft, 8),
    (">>", Binary::ShiftRight, 8),
    ("<=", Binary::LessOrEqual, 7),
    (">=", Binary::GreaterOrEqual, 7),
    ("<", Binary::Less, 7),
    (">", Binary::Greater, 7),
    ("+", Binary::Add, 9),
    ("-", Binary::Subtract, 9),
    ("*", Binary::Multiply, 10),
    ("/", Binary::Divide, 10),
    ("%", Binary::Remainder, 10),
];

#[derive(Debug)]
pub(super) struct Node {
    pub form: Form,
    pub children: Vec<Node>,
    pub span: Range<usize>,
    depth: usize,
}

#[derive(Debug)]
pub(super) enum Form {
    Literal(Value),
    Name(String),
    Unary(Unary),
    Dereference,
    AddressOf,
    Binary(Binary),
    Choice,
    Index,
    Call(String),
    /// With `.` or `->`, which mean the same here.
    Member(String),
    /// A type's name, and how many `*` follow it.
    Type(String, u8),
    /// To the first child, which is a type.
    Cast,
}

impl Node {
    /// What a chain of members and elements starts at.
    pub fn root(&self) -> &Self {
        match (&self.form, self.children.first()) {
            (Form::Member(_) | Form::Index, Some(base)) => base.root(),
            _ => self,
        }
    }
}

type Parsed = Result<Node, Mistake>;

/// `is_type` decides, as in C, whether `(name) - 1` is a cast.
pub(super) fn parse(text: &str, is_type: &dyn Fn(&str) -> bool) -> Parsed {
    if text.len() > MAX_LENGTH {
        return Err(Mistake { message: format!("an expression may have at most {MAX_LENGTH} bytes"), span: 0..0 });
    }
    let mut parser = Parser { text, is_type, position: 0, nesting: 0 };
    let node = parser.choice()?;
    match parser.rest().chars().next() {
        None => Ok(node),
        Some('=') => Err(parser.mistake("unexpected `=`; to compare, write `==`")),
        Some(c) => Err(parser.mistake(&format!("unexpected `{c}`; an operator or the end should follow"))),
    }
}

/// The parts of `text` that `&&` joins. Text that does not parse is one part.
pub(crate) fn conjuncts(text: &str) -> Vec<&str> {
    let Ok(whole) = parse(text, &|_| false) else { return vec![text] };
    let (mut parts, mut pending) = (Vec::new(), vec![&whole]);
    while let Some(node) = pending.pop() {
        match node.form {
            Form::Binary(Binary::And) => pending.extend(node.children.iter().rev()),
            _ => parts.push(&text[node.span.clone()]),
        }
    }
    parts
}

struct Parser<'t> {
    text: &'t str,
    is_type: &'t dyn Fn(&str) -> bool,
    position: usize,
    nesting: usize,
}

impl<'t> Parser<'t> {
    fn rest(&self) -> &'t str {
        self.text[self.position..].trim_start()
    }

    fn start(&self) -> usize {
        self.text.len() - self.rest().len()
    }

    fn take(&mut self, length: usize) -> &'t str {
        let token = &self.rest()[..length];
        self.position = self.start() + length;
        token
    }

    fn eat(&mut self, token: &str) -> bool {
        self.rest().starts_with(token) && !self.take(token.len()).is_empty()
    }

    fn expect(&mut self, token: &str) -> Result<(), Mistake> {
        if self.eat(token) { Ok(()) } else { Err(self.mistake(&format!("expected `{token}`"))) }
    }

    fn mistake(&self, message: &str) -> Mistake {
        Mistake { message: message.into(), span: self.start()..self.start() }
    }

    fn too_deep(&self) -> Mistake {
        self.mistake(&format!("an expression may nest at most {MAX_DEPTH} deep"))
    }

    fn node(&self, start: usize, form: Form, children: Vec<Node>) -> Parsed {
        let depth = 1 + children.iter().map(|child| child.depth).max().unwrap_or(0);
        if depth > MAX_DEPTH {
            return Err(self.too_deep());
        }
        Ok(Node { form, children, span: start..self.position, depth })
    }

    fn nested(&mut self, rule: fn(&mut Self) -> Parsed) -> Parsed {
        self.nesting += 1;
        let node = if self.nesting > MAX_DEPTH { Err(self.too_deep()) } else { rule(self) };
        self.nesting -= 1;
        node
    }

    fn choice(&mut self) -> Parsed {
        let start = self.start();
        let condition = self.binary(1)?;
        if !self.eat("?") {
            return Ok(condition);
        }
        let then = self.nested(Self::choice)?;
        self.expect(":")?;
        let otherwise = self.nested(Self::choice)?;
        self.node(start, Form::Choice, vec![condition, then, otherwise])
    }

    fn binary(&mut self, weakest: u8) -> Parsed {
        let start = self.start();
        let mut left = self.unary()?;
        while let Some(&(token, operator, precedence)) = OPERATORS.iter().find(|it| self.rest().starts_with(it.0))
            && precedence >= weakest
        {
            self.take(token.len());
            let right = self.binary(precedence + 1)?;
            left = self.node(start, Form::Binary(operator), vec![left, right])?;
        }
        Ok(left)
    }

    fn unary(&mut self) -> Parsed {
        let start = self.start();
        let form = match self.rest().chars().next() {
            Some('-') => Form::Unary(Unary::Negate),
            Some('!') => Form::Unary(Unary::Not),
            Some('~') => Form::Unary(Unary::Complement),
            Some('*') => Form::Dereference,
            Some('&') => Form::AddressOf,
            Some('(') if let Some(target) = self.cast() => {
                let operand = self.nested(Self::unary)?;
                return self.node(start, Form::Cast, vec![target, operand]);
            }
            _ => {
                let primary = self.primary()?;
                return self.postfix(start, primary);
            }
        };
        self.take(1);
        let operand = self.nested(Self::unary)?;
        self.node(start, form, vec![operand])
    }

    /// Takes `(type)`, if that is what follows.
    fn cast(&mut self) -> Option<Node> {
        self.attempt(|parser| {
            parser.take(1);
            let (node, lone_name) = parser.type_name().filter(|_| parser.eat(")"))?;
            let rest = parser.rest();
            let is_operand = rest.starts_with(|c: char| c.is_alphanumeric() || "_`$(~!".contains(c));
            let is_either = rest.starts_with(['-', '*', '&', '%']);
            let is_cast = |name: String| is_operand || is_either && (parser.is_type)(&name);
            let is_operator = ["!=", "->", "&&"].iter().any(|operator| rest.starts_with(operator));
            (!is_operator && lone_name.is_none_or(is_cast)).then_some(node)
        })
    }

    /// Leaves the text alone unless `rule` fits it.
    fn attempt(&mut self, rule: impl FnOnce(&mut Self) -> Option<Node>) -> Option<Node> {
        let position = self.position;
        let node = rule(self);
        if node.is_none() {
            self.position = position;
        }
        node
    }

    /// `struct proc *` or `unsigned long`. One that is a single name, which could be a value's, comes with that name.
    fn type_name(&mut self) -> Option<(Node, Option<String>)> {
        let (start, mut words, mut pointers) = (self.start(), Vec::<String>::new(), 0u8);
        loop {
            let word = match self.rest().chars().next() {
                Some('*') if !words.is_empty() && self.eat("*") => {
                    pointers = pointers.checked_add(1)?;
                    continue;
                }
                Some('`') => self.quoted('`').ok()?,
                Some(c) if c.is_alphabetic() || c == '_' => self.word()?.into(),
                _ => break,
            };
            if word != "const" && word != "volatile" {
                words.push(Some(word).filter(|_| pointers == 0)?);
            }
        }
        let lone_name = Some(words.first()?.clone()).filter(|_| words.len() == 1 && pointers == 0);
        Some((self.node(start, Form::Type(words.join(" "), pointers), Vec::new()).ok()?, lone_name))
    }

    /// `struct proc, link.next`, as members of that type.
    fn member_path(&mut self) -> Parsed {
        let start = self.start();
        let target = self.attempt(|parser| Some(parser.type_name()?.0));
        let target = target.ok_or_else(|| self.mistake("expected a type, such as `struct proc`"))?;
        self.expect(",")?;
        let first = self.member(start, target)?;
        self.postfix(start, first)
    }

    fn member(&mut self, start: usize, base: Node) -> Parsed {
        let member = self.word().ok_or_else(|| self.mistake("expected a member's name"))?;
        self.node(start, Form::Member(member.into()), vec![base])
    }

    fn postfix(&mut self, start: usize, mut node: Node) -> Parsed {
        loop {
            node = if self.eat("[") {
                let index = self.nested(Self::choice)?;
                self.expect("]")?;
                self.node(start, Form::Index, vec![node, index])?
            } else if self.eat("->") || self.eat(".") {
                self.member(start, node)?
            } else {
                return Ok(node);
            };
        }
    }

    /// Letters, digits, `_`, and the `::` of C++ and Rust paths.
    fn word(&mut self) -> Option<&'t str> {
        let mut after = self.rest();
        loop {
            after = after.trim_start_matches(|c: char| c.is_alphanumeric() || c == '_');
            let Some(more) = after.strip_prefix("::") else { break };
            after = more;
        }
        Some(self.take(self.rest().len() - after.len())).filter(|word| !word.is_empty())
    }

    fn primary(&mut self) -> Parsed {
        let start = self.start();
        let form = match self.rest().chars().next() {
            Some('(') => {
                self.take(1);
                let inner = self.nested(Self::choice)?;
                return self.expect(")").map(|()| inner);
            }
            Some(quote @ ('"' | '\'')) => Form::Literal(Value::Text(self.quoted(quote)?)),
            Some('`') => Form::Name(self.quoted('`')?),
            Some('0'..='9') => Form::Literal(self.number()?),
            _ => {
                // GDB and the GNU assembler put a sign before a register.
                let _ = self.eat("$") || self.eat("%");
                let name = self.word().ok_or_else(|| self.mistake("expected a name, a number or `(`"))?;
                if self.eat("(") {
                    return self.call(start, name);
                }
                Form::Name(name.into())
            }
        };
        self.node(start, form, Vec::new())
    }

    fn call(&mut self, start: usize, name: &str) -> Parsed {
        let whole_type = |parser: &mut Self| {
            let (node, lone_name) = parser.type_name().filter(|_| parser.rest().starts_with(')'))?;
            lone_name.is_none_or(|name| (parser.is_type)(&name)).then_some(node)
        };
        let mut arguments = vec![match name {
            "sizeof" if let Some(target) = self.attempt(whole_type) => target,
            "offsetof" => self.nested(Self::member_path)?,
            _ => self.nested(Self::choice)?,
        }];
        if name == "container_of" {
            self.expect(",")?;
            arguments.push(self.nested(Self::member_path)?);
        }
        while !matches!(name, "offsetof" | "container_of") && self.eat(",") {
            arguments.push(self.nested(Self::choice)?);
        }
        self.expect(")")?;
        self.node(start, Form::Call(name.into()), arguments)
    }

    fn number(&mut self) -> Result<Value, Mistake> {
        let start = self.start();
        let is_part = |c: char| c.is_alphanumeric() || c == '_' || c == '.';
        let text = self.take(self.rest().find(|c| !is_part(c)).unwrap_or(self.rest().len()));
        let mistake = |message| Mistake { message, span: start..self.position };
        if text.len() > 1 && text.starts_with('0') && text.bytes().all(|digit| digit.is_ascii_digit()) {
            return Err(mistake(format!(
                "`{text}` is ambiguous; drop the leading zero, or write 0x for hex or 0o for octal"
            )));
        }
        // As in C, a constant is signed if it fits, so that comparing with a signed value works.
        let integer = units::parse_number(text)
            .map(|number| i64::try_from(number).map_or(Value::Unsigned(number), Value::Signed));
        let float = || text.parse().ok().filter(|_| text.contains('.')).map(Value::Float);
        let duration = || units::parse_duration(text, Default::default()).ok().filter(|_| text.ends_with('s'));
        let value = integer.or_else(float).or_else(|| Some(Value::Signed(duration()?.as_nanos() as i64)));
        value.ok_or_else(|| mistake(format!("`{text}` is not a 64-bit number; write one like 4096 or 0x1000")))
    }

    fn quoted(&mut self, quote: char) -> Result<String, Mistake> {
        let mut text = String::new();
        let mut chars = self.rest().char_indices().skip(1);
        while let Some((index, c)) = chars.next() {
            if c == quote {
                self.take(index + 1);
                return Ok(text);
            }
            match (c == '\\').then(|| chars.next()).flatten() {
                None => text.push(c),
                Some((_, 'n')) => text.push('\n'),
                Some((_, 'r')) => text.push('\r'),
                Some((_, 't')) => text.push('\t'),
                Some((_, escaped @ ('\\' | '"' | '\'' | '`'))) => text.push(escaped),
                Some((_, other)) => text.extend(['\\', other]),
            }
        }
        Err(self.mistake(&format!("the closing {quote} is missing")))
    }
}
