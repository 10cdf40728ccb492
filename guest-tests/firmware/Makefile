# Builds into OUT the guests that firmware boots, with the distribution's boot loaders.
# LINUX is the folder with the vmlinuz and initrd for linux.img.
OUT ?= ../../target/firmware
override OUT := $(abspath $(OUT))
.DELETE_ON_ERROR:
.SECONDARY:

RUNTIME = $(addprefix ../runtime/,guest.c bump.S boot_entry.S)
WARNINGS = -O2 -g -Wall -Wextra -Werror -ffreestanding -fno-stack-protector -mno-red-zone
BARE = $(WARNINGS) -fno-pic -mgeneral-regs-only -nostdlib -static -no-pie -Wl,--build-id=none,-z,noexecstack,-z,max-page-size=4096
HIGH = 0xffffffff80000000

$(OUT):
	mkdir -p $@

$(OUT)/kernel_32.elf: VARIANT = -m32
$(OUT)/kernel_64.elf: VARIANT = -mcmodel=kernel -DBASE=$(HIGH) -Wl,--defsym=virtual_base=$(HIGH)
$(OUT)/kernel_%.elf: kernel.c $(RUNTIME) Makefile | $(OUT)
	$(CC) $(BARE) $(VARIANT) -fuse-ld=lld -I../runtime -o $@ $< $(RUNTIME) -T ../runtime/guest.ld

$(OUT)/grub.iso: $(OUT)/kernel_64.elf
	install -D $< $@.d/boot/kernel
	printf 'insmod all_video\nmultiboot2 /boot/kernel\nboot\n' | install -D /dev/stdin $@.d/boot/grub/grub.cfg
	grub-mkrescue --fonts= --locales= --themes= -o $@ $@.d -quiet 2>&1 | sed '/^xorriso [0-9]\|^$$/d'

SYSLINUX = /usr/lib/ISOLINUX/isolinux.bin $(addprefix /usr/lib/syslinux/modules/bios/,ldlinux.c32 libcom32.c32 mboot.c32)
$(OUT)/isolinux.iso: $(OUT)/kernel_32.elf
	install -Dt $@.d/isolinux $(SYSLINUX)
	gzip -c $< >$@.d/kernel.gz
	printf 'default own\nlabel own\nkernel mboot.c32\nappend /kernel.gz\n' >$@.d/isolinux/isolinux.cfg
	xorrisofs -quiet -o $@ -b isolinux/isolinux.bin -no-emul-boot -boot-load-size 4 -boot-info-table $@.d 2>&1 | sed '/^xorriso [0-9]\|^$$/d'

$(OUT)/boot_sector.elf: boot_sector.S | $(OUT)
	$(CC) $(BARE) -m32 -Wl,-e,entry,-Ttext=0x7c00 -o $@ $<

$(OUT)/boot_sector_ide.img: $(OUT)/boot_sector.elf
	objcopy -O binary -j .text $< $@

# SeaBIOS cannot read a virtio disk of less than two cylinders.
$(OUT)/boot_sector_virtio.img: $(OUT)/boot_sector_ide.img
	cp $< $@ && truncate -s 2M $@

# The two usual ways to an EFI file: linked as PE by Clang, or made from an ELF file with gnu-efi.
PE = clang $(WARNINGS) -target x86_64-unknown-windows -gdwarf -nostdlib -fuse-ld=lld -I$(OUT) -Wl,-entry:efi_main,-debug:dwarf
$(OUT)/driver.efi: driver.c efi.h | $(OUT)
	$(PE) -Wl,-subsystem:efi_boot_service_driver -o $@ $<

$(OUT)/linked.efi: application.c efi.h $(OUT)/driver.efi
	$(PE) -Wl,-subsystem:efi_application -o $@ $<

$(OUT)/converted.so: application.c efi.h $(OUT)/driver.efi
	$(CC) $(WARNINGS) -fpic -fno-ipa-cp -Wa,-I$(OUT) -shared -nostdlib -Wl,-Bsymbolic,-z,noexecstack -T /usr/lib/elf_x86_64_efi.lds \
		-o $@ /usr/lib/crt0-efi-x86_64.o $< -lgnuefi

$(OUT)/converted.efi: $(OUT)/converted.so
	objcopy --strip-all -j .text -j .data -j .dynamic -j .dynsym -j '.rel*' --target efi-app-x86_64 $< $@

# It is not installed, since that would add it to this machine's boot menu.
$(OUT)/memtest.bin: | $(OUT)
	cd $(OUT) && apt-get download -qq memtest86+ 2>/dev/null
	dpkg-deb --fsys-tarfile $(OUT)/memtest86+_*.deb | tar -xO --wildcards './boot/m*86+x64*' --occurrence=1 >$@

# A disk with one FAT partition, from 1 MiB to its end, and GRUB before that.
# The AMD rig's KVM is not told of `xsetbv`, so it misstates the size of that state, and Linux would warn.
# `rdinit` keeps the words before it from becoming init's arguments.
FAT = -i $@@@1M
$(OUT)/linux.img: $(LINUX)/vmlinuz $(LINUX)/initrd Makefile | $(OUT)
	printf 'linux (hd0,1)/vmlinuz %s\ninitrd (hd0,1)/initrd\nboot\n' 'console=ttyS0 noxsave rdinit=/init $(OPTIONS)' >$@.cfg
	grub-mkimage -O i386-pc -p / -c $@.cfg -o $@.core biosdisk part_msdos fat linux
	cat /usr/lib/grub/i386-pc/boot.img $@.core >$@
	{ printf '\200\0\0\0\16\0\0\0\0\10\0\0\0\0\2\0' && head -c 48 /dev/zero; } | dd of=$@ bs=1 seek=446 conv=notrunc status=none
	truncate -s 65M $@
	mformat $(FAT) -T 131072 ::
	mcopy $(FAT) $(LINUX)/vmlinuz $(LINUX)/initrd ::

$(OUT)/%.nm: $(OUT)/%.elf
	nm -n $< >$@
