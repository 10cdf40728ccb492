# The guests of the manual. endless.elf is relay.elf, but runs until it is stopped; gates.elf triple-faults.
BUILD = $(CC) -g -O1 -fno-inline -Wall -Wextra -ffreestanding -mgeneral-regs-only -fno-pic -fno-stack-protector \
	-nostdlib -static -no-pie -Wl,-e,entry -o $@ $<

relay.elf: relay.c
	$(BUILD)

endless.elf: relay.c
	$(BUILD) -DTICKS=-1u

gates.elf: gates.c
	$(BUILD)
