/* Prints the slowest rank's mean seconds for an in-place MPI_Allreduce of floats. Arguments: iterations, then bytes. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

int main(int count, char **words) {
  int rank, iterations = atoi(words[1]);
  MPI_Init(&count, &words);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  for (int word = 2; word < count; word++) {
    int length = atoi(words[word]) / sizeof(float);
    float *values = calloc(length, sizeof(float));
    double began = 0;
    for (int turn = -5; turn < iterations; turn++) {
      if (turn == 0) {
        MPI_Barrier(MPI_COMM_WORLD);
        began = MPI_Wtime();
      }
      MPI_Allreduce(MPI_IN_PLACE, values, length, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    }
    double seconds = (MPI_Wtime() - began) / iterations;
    MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    if (rank == 0) printf("%g\n", seconds);
    free(values);
  }
  return MPI_Finalize();
}
