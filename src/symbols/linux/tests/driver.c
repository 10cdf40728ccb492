// A module with code in two sections, each of which starts at 0 in the file.
__attribute__((section(".modinfo"), used)) static const char info[] = "name=driver\0vermagic=6.0-test SMP";
struct card { long id; int speed; };
long vfs_write(long);

__attribute__((noipa)) long transmit(struct card *card, int length) {
  long sent = vfs_write(card->speed);
  return sent + length;
}

__attribute__((section(".init.text"))) long start(struct card *first) {
  return transmit(first, 3) + 1;
}
