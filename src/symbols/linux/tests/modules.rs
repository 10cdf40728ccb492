//! What modules say about themselves in DWARF and BTF.

use super::{NEWEST, addr, build, load, tables};
use crate::addr::VirtAddr;
use crate::config::Text;
use crate::expr::types::{self, Shape};
use crate::symbols::tests::damage::fuzz_loading;
use crate::symbols::tests::{Workshop, assert_refused};
use crate::symbols::{KernelModule, Program, Want};

const SECTIONS: [(&str, VirtAddr); 2] =
    [(".text", VirtAddr(0xffff_ffff_c000_5000)), (".init.text", VirtAddr(0xffff_ffff_c000_1000))];

fn driver(shop: &Workshop, flags: &str) -> KernelModule {
    shop.write("driver.c", include_str!("driver.c"));
    shop.run(&format!("gcc -c -O2 -fno-pic -mcmodel=kernel {flags} driver.c -o driver.ko"));
    Program::load_module(&shop.path("driver.ko")).unwrap()
}

#[test]
fn dwarf_follows_each_section_to_its_place() {
    let shop = build(NEWEST);
    let kernel = load(&shop);
    for flags in ["-O0 -gdwarf-4", "-O0 -gdwarf-5", "-O0 -g -gz"] {
        let address = |name: &str| SECTIONS.into_iter().find(|section| section.0 == name).map(|section| section.1);
        let placed = driver(&shop, flags).place(&kernel, address).unwrap();
        for ((section, start), line) in SECTIONS.into_iter().zip(["driver.c:8", "driver.c:12"]) {
            let site = placed.sites(&Text::new(line), Want::default()).unwrap()[0];
            let answer = shop.run(&format!("addr2line -s -e driver.ko -j {section} {:#x}", site - start));
            assert_eq!([answer.trim(), &placed.short_source(site).unwrap()], [line; 2], "{flags}");
        }
        let declaration = placed.declaration(placed.named("transmit")[0]);
        assert_eq!(declaration, "transmit(struct card *card, int length) -> long int");
    }
    let plain = driver(&shop, "").place_anywhere(&kernel).unwrap();
    assert_refused(plain.sites(&Text::new("driver.c:8"), Want::default()), &["-g"]);
}

#[test]
fn damaged_dwarf() {
    let shop = build(NEWEST);
    driver(&shop, "-g");
    fuzz_loading(&shop, "driver.ko", || Program::load_module(&shop.path("driver.ko"))?.imagine_alone());
}

#[test]
fn a_module_alone_names_what_it_imports() {
    let module = driver(&Workshop::new(), "-g").imagine_alone().unwrap();
    let call = module.instructions(addr(&module, "transmit")).unwrap().find(|it| it.is_call_near()).unwrap();
    assert_eq!(module.kernel().label(VirtAddr(call.near_branch_target())).unwrap(), "vfs_write");
}

#[test]
fn btf_may_stand_alone_or_on_an_outline_of_the_kernel() {
    let shop = build(NEWEST);
    let (kernel, [whole, outline, rest]) = (load(&shop), tables::btf_out_of_tree());
    [("whole", whole), ("outline", outline), ("rest", rest)].into_iter().for_each(|(name, it)| shop.write(name, it));
    for sections in ["--add-section .BTF=whole", "--add-section .BTF=rest --add-section .BTF.base=outline"] {
        driver(&shop, "");
        shop.run(&format!("objcopy {sections} driver.ko"));
        let module = Program::load_module(&shop.path("driver.ko")).unwrap().place_anywhere(&kernel).unwrap();
        assert_eq!(module.declaration(module.named("transmit")[0]), "transmit(struct card *card) -> int");
        assert_eq!(module.member_offset("card", "speed"), Some(8));
        let (types, signature) = (module.types().unwrap(), module.signature(addr(&module, "start")).unwrap());
        let Shape::Pointer(Some(task)) = types.describe(signature.parameters[0].ty).shape else { panic!() };
        let comm = types::members(types, task).into_iter().find(|member| member.name == "comm");
        assert_eq!(comm.unwrap().bit_offset, 64, "{sections}");
    }
}
