//! Typed expressions over the initialised data of an image.

use super::Workshop;
use crate::addr::VirtAddr;
use crate::expr::types::{TypeId, Types};
use crate::expr::{self, Binding, Env, Expr, Scope, Space};
use crate::symbols::Program;
use crate::value::{Fault, Value};

/// `req` points at the variable `request`.
struct Data(Program, TypeId);

impl Scope for Data {
    type Input = ();
    const HAS_MEMORY: bool = true;

    fn resolve(&self, text: &str) -> Option<Binding<()>> {
        (text == "req").then_some(Binding { ty: Some(self.1), ..Expr::Input(()).into() })
    }

    fn unknown(&self, name: &str) -> String {
        name.into()
    }

    fn types(&self) -> Option<&dyn Types> {
        self.0.types()
    }
}

impl Env<()> for Data {
    const LENIENT: bool = false;

    fn input(&self, (): &()) -> Result<Value, Fault> {
        Ok(Value::Unsigned(self.0.named("request")[0].addr.0))
    }

    fn read(&self, _: Space, addr: u64, bytes: &mut [u8]) -> Result<(), Fault> {
        bytes.iter_mut().zip(self.0.code(VirtAddr(addr))).for_each(|(byte, found)| *byte = *found);
        Ok(())
    }
}

#[test]
fn members_have_the_values_that_the_compiler_gave_them() {
    let shop = Workshop::new();
    shop.write("hidden.c", "struct hidden { char pad; long code; } secret = { 1, 99 };");
    for version in [4, 5] {
        let program = shop.gcc(&format!("-gdwarf-{version} types.c hidden.c"));
        let ty = program.signature(shop.nm("_start")).unwrap().parameters[0].ty;
        let data = Data(program, ty);
        for (text, type_name, value) in [
            ("req->name", "const char *", Value::Text("disk".into())),
            ("req->tag", "byte", Value::Unsigned(200)),
            ("req->hdr.len", "short int", Value::Signed(-7)),
            ("req->hdr.flag", "unsigned int", Value::Unsigned(1)),
            ("req->hdr.delta", "int", Value::Signed(-3)),
            ("req->ratio", "float", Value::Float(0.5)),
            ("req->level", "enum level", Value::Enum(-1, "LOW".into())),
            ("req->grid[1]", "short int[3]", Value::Bytes(vec![4, 0, 5, 0, 6, 0])),
            ("req->grid[1][2]", "short int", Value::Signed(6)),
            ("req->next", "struct request *const", Value::Unsigned(shop.nm("request").0)),
            ("req->next->next->label", "char[8]", Value::Text("abc".into())),
            ("req->hidden->code", "long int", Value::Signed(99)),
        ] {
            let compiled = expr::compile(text, &data).unwrap();
            assert_eq!(compiled.expr.evaluate(&data), Ok(value), "{text}");
            assert_eq!(compiled.type_name.as_deref(), Some(type_name), "{text}");
        }
    }
    assert!(shop.gcc("types.c hidden.c").types().is_none());
}
