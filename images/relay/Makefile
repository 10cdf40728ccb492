# The guest of docs/tutorial.md. endless.elf is the same, but runs until it is stopped, for docs/live.md.
relay.elf endless.elf: relay.c Makefile
	$(CC) $(DEFINES) -g -O1 -fno-inline -Wall -Wextra -ffreestanding -mgeneral-regs-only -fno-pic -fno-stack-protector \
		-nostdlib -static -no-pie -Wl,-e,entry -o $@ relay.c

endless.elf: DEFINES = -DTICKS=-1u
