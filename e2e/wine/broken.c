// A build that exits at start.
int main(void) {
    return 3;
}
