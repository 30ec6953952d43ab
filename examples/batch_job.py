"""Labels reviews with `baton run-batch`, in the current folder: python examples/batch_job.py [MODEL]

Stop it and run it again, and it goes on from where it was.
"""

import json
import subprocess
import sys

REVIEWS = ["I loved every minute.", "It broke after a day.", "The best soup in town!"]

with open("reviews.jsonl", "w", encoding="utf-8") as requests:
    for number, review in enumerate(REVIEWS):
        messages = [{"role": "user", "content": f"Is this review positive or negative?\n\n{review}"}]
        body = {"messages": messages, "regex": "positive|negative", "temperature": 0}
        line = {"custom_id": f"review-{number}", "method": "POST", "url": "/v1/chat/completions", "body": body}
        print(json.dumps(line), file=requests)

model = sys.argv[1] if len(sys.argv) > 1 else "ibm-granite/granite-4.0-350m"
command = ["run-batch", "--model-path", model, "-i", "reviews.jsonl", "-o", "labels.jsonl"]
subprocess.run([sys.executable, "-m", "baton", *command], check=True)

with open("labels.jsonl", encoding="utf-8") as rows:
    for row in map(json.loads, rows):
        print(row["custom_id"], row["error"] or row["response"]["body"]["choices"][0]["message"]["content"])
