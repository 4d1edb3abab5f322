/* Stands in for pnputil: records its command line, and ends with the status in C:\status.txt. */
#include <stdio.h>

int main(int argc, char **argv)
{
    FILE *log = fopen("C:\\pnputil.log", "a");
    FILE *wanted = fopen("C:\\status.txt", "r");
    FILE *inf = argc > 2 ? fopen(argv[2], "r") : NULL;
    int status = 0;

    if (!log || !inf || (wanted && fscanf(wanted, "%d", &status) != 1))
        return 2;
    for (int i = 1; i < argc; i++)
        fprintf(log, "%s%c", argv[i], i + 1 < argc ? '|' : '\n');
    return status;
}
