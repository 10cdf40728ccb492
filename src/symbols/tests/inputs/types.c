typedef unsigned char byte;
enum level { LOW = -1, HIGH = 200 };
struct hidden;
struct request {
    const char *name;
    byte tag;
    struct { short len; unsigned flag : 1; int delta : 5; } hdr;
    union { float ratio; int raw; };
    enum level level;
    short grid[2][3];
    char label[8];
    struct request *const next;
    struct hidden *hidden;
};
extern struct hidden secret;
struct request request = { "disk", 200, { -7, 1, -3 }, { 0.5 }, LOW, { { 1, 2, 3 }, { 4, 5, 6 } }, "abc", &request, &secret };
void _start(struct request *req) {}
