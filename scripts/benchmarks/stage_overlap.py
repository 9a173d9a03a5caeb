"""Measure how much clustering overlaps the next batch's sampling, with the real NLI model and a stub server.

    python -m scripts.benchmarks.stage_overlap DATA [--rows 512] [--delay 0.5]

The server replays recorded samples on loopback after a fixed delay. Like a remote server, it uses almost no
local CPU; a real local server would compete for the CPU and prevent any overlap.
"""

import argparse
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from consensus import Estimator
from scripts.common import Row, measure_seconds, print_table, read_jsonl


class ReplayServer(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, rows: list[Row], delay: float) -> None:
        super().__init__(("127.0.0.1", 0), ReplayHandler)
        self.rows, self.delay = {f"Question: {row['question'].strip()}": row for row in rows}, delay


class ReplayHandler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        row = self.server.rows.get(body["messages"][-1]["content"], {"answer": "Red", "samples": ["Red"]})
        texts = row["samples"][: body.get("n", 1)] if body["temperature"] else [row["answer"]]
        time.sleep(self.server.delay)
        payload = json.dumps({"choices": [{"message": {"content": text}, "finish_reason": "stop"} for text in texts]})
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(payload.encode())

    def log_message(self, *_: object) -> None:
        pass


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--rows", type=int, default=512)
    parser.add_argument("--delay", type=float, default=0.5)
    arguments = parser.parse_args()
    rows = read_jsonl(arguments.data / "recorded" / "triviaqa_mistral-7b-instruct_k10.jsonl")[: arguments.rows]
    questions = [row["question"] for row in rows]
    with ReplayServer(rows, arguments.delay) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        estimator = Estimator("recorded", base_url=f"http://127.0.0.1:{server.server_port}/v1", batch_size=64)
        estimator.score(rows[:8])
        sampled = []
        workloads = {
            "sampling alone": lambda: sampled.extend(estimator.varied(methods="string_agreement").score(questions)),
            "clustering alone": lambda: estimator.score(
                [{"question": r.question, "answer": r.answer, "samples": r.samples} for r in sampled]
            ),
            "both": lambda: estimator.score(questions),
        }
        table = []
        for name, workload in workloads.items():
            estimator.model_pool.entailment_judge.clear_cache()
            table.append([name, measure_seconds(workload)])
        server.shutdown()
    print_table([f"{len(rows)} questions, in batches of 64", "seconds"], table)


if __name__ == "__main__":
    main()
