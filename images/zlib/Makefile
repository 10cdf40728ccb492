# Links the system's own libz.a (package zlib1g-dev) into a guest, with a text file for it to work on.
#   make -C images/zlib && guestflow run -c images/zlib/probes.toml
IMAGE ?= zlib.elf
TEXT ?= /usr/share/common-licenses/GPL-3
OPTIMISE ?= -O2

$(IMAGE): guest.c Makefile $(TEXT)
	$(CC) $(OPTIMISE) -g -Wall -Wextra -DTEXT='"$(TEXT)"' -ffreestanding -fno-pic -fno-stack-protector \
		-U_FORTIFY_SOURCE -nostdlib -static -no-pie -Wl,-e,entry -o $@ guest.c -l:libz.a
