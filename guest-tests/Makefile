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

COMMON = Makefile $(wildcard runtime/*.h ../images/markers/*.h) | $(OUT)
PLAIN = runtime/guest.c runtime/bump.S runtime/guest.ld
KERNEL = $(PLAIN) runtime/kernel.c runtime/kernel_entry.S
BOOT = $(PLAIN) runtime/boot_entry.S

guests_in = $(patsubst $(1)/%.c,$(OUT)/%.elf,$(wildcard $(1)/*.c))
FLAT = $(addprefix $(OUT)/,flat_16 flat_32 flat_64 switches_modes)
COMPILED = $(addprefix interpreter,-O0 -O2 -Os -rust) $(addprefix typed_arguments,-O0 -O2) $(addprefix optimised,-O0 -O2)
SPACED = busy_kernel switches_processes small_kernel own_interrupts follows_pointers interpreter
ELF = $(call guests_in,plain) $(call guests_in,kernel) $(call guests_in,boot) $(FLAT:=.elf) \
	$(COMPILED:%=$(OUT)/%.elf) $(OUT)/multiboot_info_64.elf $(OUT)/dies_64.elf $(OUT)/tight_spots_high.elf \
	$(OUT)/writes_at_random_high.elf $(OUT)/multiboot_2_tags_high.elf $(OUT)/limine-static.elf $(OUT)/limine-pie.elf \
	$(SPACED:%=$(OUT)/%_spaced.elf) $(addprefix $(OUT)/zlib,$(addsuffix .elf,-O0 -O2 -Os -short))

.PHONY: all
.DELETE_ON_ERROR:
all: $(ELF) $(ELF:.elf=.nm) $(ELF:.elf=.dis) $(FLAT:=.bin) $(addprefix $(OUT)/,zlib.toml text-1.z text-9.z)

$(OUT):
	mkdir -p $@

$(OUT)/%.elf: plain/%.c $(PLAIN) $(COMMON)
	$(LINK)

$(OUT)/%_high.elf: plain/%.c $(PLAIN) $(COMMON)
	$(LINK)

$(OUT)/%.elf: kernel/%.c $(KERNEL) $(COMMON)
	$(LINK)

# Guests in compiled/ test what compilers emit, so they get the usual code: unwind tables, red zone, SSE.
$(COMPILED:%=$(OUT)/%.elf): FLAGS := $(filter-out -mgeneral-regs-only -mno-red-zone -fno-asynchronous-unwind-tables,$(FLAGS))
$(COMPILED:%=$(OUT)/%.elf): VARIANT = -O$*

$(OUT)/interpreter-O%.elf: compiled/interpreter.c $(PLAIN) $(COMMON)
	$(LINK)

$(OUT)/typed_arguments-O%.elf: compiled/typed_arguments.c $(PLAIN) $(COMMON)
	$(LINK)

$(OUT)/optimised-O%.elf: compiled/optimised.c $(PLAIN) $(COMMON)
	$(LINK)

$(OUT)/interpreter-rust.elf: compiled/interpreter.rs ../images/markers/guestflow.rs $(COMMON)
	MAKEFLAGS= rustc --edition 2024 -g -C opt-level=2 -C panic=abort -C relocation-model=static \
		-C link-args='-nostartfiles -static -Wl,-e,entry' -o $@ $<

# Guests in boot/ are 32-bit Multiboot kernels, but for these.
$(call guests_in,boot): VARIANT = -m32
$(OUT)/pvh_info.elf: VARIANT = -DPVH
$(OUT)/five_levels.elf: VARIANT = -DFIVE_LEVELS
HIGH_HALF = -mcmodel=kernel -DBASE=0xffffffff80000000 -Wl,--defsym=virtual_base=0xffffffff80000000
$(OUT)/high_half.elf $(OUT)/tight_spots_high.elf $(OUT)/writes_at_random_high.elf: VARIANT = $(HIGH_HALF)
$(OUT)/multiboot_2_tags.elf: VARIANT = -m32 -DMULTIBOOT_2
$(OUT)/multiboot_2_tags_high.elf: VARIANT = $(HIGH_HALF) -DMULTIBOOT_2

$(OUT)/%.elf: boot/%.c $(BOOT) $(COMMON)
	$(LINK)

$(OUT)/%_64.elf: boot/%.c $(BOOT) $(COMMON)
	$(LINK)

$(OUT)/%_high.elf: boot/%.c $(BOOT) $(COMMON)
	$(LINK)

# These have memory set aside for jumps, and frame pointers. Those that run in ring 3 are linked away from where they lie.
$(OUT)/%_spaced.elf: FLAGS += -fno-omit-frame-pointer
$(OUT)/small_kernel_spaced.elf: VARIANT = -m32
$(OUT)/follows_pointers_spaced.elf $(OUT)/interpreter_spaced.elf: VARIANT = $(HIGH_HALF)
$(OUT)/busy_kernel_spaced.elf: kernel/busy_kernel.c $(KERNEL)
$(OUT)/switches_processes_spaced.elf: kernel/switches_processes.c $(KERNEL)
$(OUT)/small_kernel_spaced.elf: boot/small_kernel.c $(BOOT)
$(OUT)/own_interrupts_spaced.elf: plain/own_interrupts.c $(PLAIN)
$(OUT)/follows_pointers_spaced.elf: plain/follows_pointers.c $(PLAIN)
$(OUT)/interpreter_spaced.elf: compiled/interpreter.c $(PLAIN)

$(SPACED:%=$(OUT)/%_spaced.elf): runtime/jump_space.c $(COMMON)
	$(LINK)

# The host's target serves, so that no other has to be installed. Cargo would miss a changed kernel.ld, so it starts afresh.
$(OUT)/limine-static.elf: VARIANT = -C relocation-model=static -C code-model=kernel \
	-C link-args='-static -Wl,--defsym=base=0xffffffff80000000'
$(OUT)/limine-pie.elf: VARIANT = -C target-feature=+crt-static -C link-args=-Wl,--defsym=base=0

$(OUT)/limine-%.elf: $(addprefix limine/,Cargo.toml Cargo.lock kernel.rs kernel.ld) ../images/markers/guestflow.rs $(COMMON)
	MAKEFLAGS= cargo rustc --quiet --locked --release --manifest-path $< --target-dir $(OUT)/limine-$* -- $(VARIANT) \
		-C no-redzone -C link-args='-nostdlib -T $(abspath limine/kernel.ld)'
	cp $(OUT)/limine-$*/release/kernel $@
	rm -r $(OUT)/limine-$*

$(OUT)/flat_16.elf $(OUT)/switches_modes.elf: ORIGIN = 0x7c00
$(OUT)/flat_32.elf $(OUT)/flat_64.elf: ORIGIN = 0x100000

$(OUT)/flat_%.elf: flat/flat.S $(COMMON)
	$(CC) $(FLAGS) -DBITS=$* -Wl,-e,entry,-Ttext=$(ORIGIN) -o $@ $<

$(OUT)/%.elf: flat/%.S $(COMMON)
	$(CC) $(FLAGS) -Wl,-e,entry,-Ttext=$(ORIGIN) -o $@ $<

$(OUT)/%.bin: $(OUT)/%.elf
	objcopy -O binary -j .text $< $@

# The zlib example, by its own recipe. The short one is for probing every instruction.
ZLIB = ../images/zlib
TEXT = /usr/share/common-licenses/GPL-3

$(OUT)/zlib-O%.elf: $(ZLIB)/guest.c $(ZLIB)/Makefile $(OUT)/text.txt
	$(MAKE) -C $(ZLIB) IMAGE=$@ TEXT=$(OUT)/text.txt OPTIMISE=-O$*

$(OUT)/zlib-short.elf: $(ZLIB)/guest.c $(ZLIB)/Makefile $(OUT)/short.txt
	$(MAKE) -C $(ZLIB) IMAGE=$@ TEXT=$(OUT)/short.txt

$(OUT)/zlib.toml: $(ZLIB)/probes.toml | $(OUT)
	cp $< $@

$(OUT)/text.txt: $(TEXT) | $(OUT)
	cp $< $@

$(OUT)/short.txt: $(TEXT) | $(OUT)
	head -c $$((10 * $(SCALE) + 40)) $< >$@

$(OUT)/deflate: host/deflate.c | $(OUT)
	$(CC) -O2 -o $@ $< -l:libz.a

$(OUT)/text-%.z: $(OUT)/deflate $(OUT)/text.txt
	$< $* <$(OUT)/text.txt >$@

$(OUT)/%.nm: $(OUT)/%.elf
	nm -n $< >$@

$(OUT)/%.dis: $(OUT)/%.elf
	objdump -d --no-show-raw-insn $< >$@
