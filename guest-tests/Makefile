# Builds every test guest into OUT, each with its symbols (.nm) and its disassembly (.dis).
# SCALE is the length of the guests' loops, in percent; use a separate OUT for each value.
OUT ?= ../target/guests
SCALE ?= 100
override OUT := $(abspath $(OUT))

# Linkers from binutils 2.39 on warn about writable code, which some guests need.
ALLOW_RWX := $(shell ld --help | grep -o -m1 -e --no-warn-rwx-segments | sed 's/^/-Wl,/')
# Some hosts emulate ring 0, and their emulator has no vector arithmetic.
FLAGS = -O2 -g -Wall -Wextra -Werror -Iruntime -DSCALE=$(SCALE) \
	-ffreestanding -fno-pic -fno-stack-protector -fcf-protection=none -fno-asynchronous-unwind-tables \
	-mgeneral-regs-only -mno-red-zone \
	-nostdlib -static -no-pie -Wl,--build-id=none,-z,noexecstack,-z,max-page-size=4096 $(ALLOW_RWX)
LINK = $(CC) $(FLAGS) $(VARIANT) -o $@ $(filter %.c %.S,$^) -T $(filter %.ld,$^)

COMMON = Makefile $(wildcard runtime/*.h) | $(OUT)
PLAIN = runtime/guest.c runtime/bump.S runtime/guest.ld
KERNEL = $(PLAIN) runtime/kernel.c runtime/kernel_entry.S
BOOT = $(PLAIN) runtime/boot_entry.S

guests_in = $(patsubst $(1)/%.c,$(OUT)/%.elf,$(wildcard $(1)/*.c))
FLAT = $(addprefix $(OUT)/,$(if $(wildcard flat/*.S),flat_16 flat_32 flat_64 switches_modes))
ELF = $(call guests_in,plain) $(call guests_in,kernel) $(call guests_in,boot) $(FLAT:=.elf) \
	$(if $(wildcard boot/*.c),$(OUT)/multiboot_info_64.elf)

.PHONY: all
.DELETE_ON_ERROR:
all: $(ELF) $(ELF:.elf=.nm) $(ELF:.elf=.dis) $(FLAT:=.bin)

$(OUT):
	mkdir -p $@

$(OUT)/%.elf: plain/%.c $(PLAIN) $(COMMON)
	$(LINK)

$(OUT)/%.elf: kernel/%.c $(KERNEL) $(COMMON)
	$(LINK)

$(OUT)/%.nm: $(OUT)/%.elf
	nm -n $< >$@

$(OUT)/%.dis: $(OUT)/%.elf
	objdump -d --no-show-raw-insn $< >$@
