"""How often the five most similar examples share the query's class, beside TracInCP: python -m benchmarks.neighbours"""

from tempfile import TemporaryDirectory

from benchmarks.peers.tracin import tracin
from benchmarks.workloads import cnn, mlp


def main():
    print("| Run | `similar` | TracInCP |\n|---|---|---|")
    for job in (mlp("momentum"), mlp("adamw"), cnn()):
        with TemporaryDirectory() as folder:
            job.record(folder)
            run, queries = job.load(folder), job.queries()
            models = [run.model((start + end - 1) // 2) for start, end in run.path_kernel().stretches]
            scores = run.similar(queries).values, tracin(job, models, queries)
        ours, theirs = ((job.data[1][each.topk(5).indices] == queries[1][:, None]).double().mean() for each in scores)
        print(f"| {job.name} | {ours:.1%} | {theirs:.1%} |", flush=True)


if __name__ == "__main__":
    main()
