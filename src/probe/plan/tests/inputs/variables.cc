namespace kern {
enum class Mode : unsigned char { Off, On = 200 };
struct Base { int id; };
template <class T> struct Box { T items[2]; };
class Task : public Base {
public:
    static int made;
    Mode mode;
    Box<short> box;
    bool ready;
    KEEP int step(const Task &other, int times);
};
int Task::made = 2;
Task tasks[2] = { { { 7 }, Mode::On, { { -1, 2 } }, true }, { { 8 }, Mode::Off, { { 3, -4 } }, false } };
Task *current = tasks;
}

KEEP void use(long value) { sink = value; }

int kern::Task::step(const Task &other, int times)
{
    int sum = id;
    for (int i = 0; i < times; i++) {
        Box<int> both = { { sum, i } };
        sum += other.id, made++, id += 10;
        use(sum); /* here */
        use(both.items[0] + both.items[1] + times);
    }
    return sum;
}

extern "C" void run() { use(kern::current->step(kern::tasks[1], HIDE(2))); }
