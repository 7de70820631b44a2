#!/bin/sh
# From nothing to a chat model. Run it from the root of a checkout; run again, it goes on from where it stopped.
#
#   examples/from-scratch/run.sh [TEXT_FILE...]
#
# OVERRIDES goes to each training, as in OVERRIDES="train.duration=20" for a quick trial.
set -eu
recipe=$(dirname "$0")
out=runs/from-scratch
data=$out/data

echo "== 1. Data and a tokenizer"
python3 "$recipe/make_data.py" "$@"
nightrun data tokenizer $data/tokenizer-sample.jsonl --out $out/tokenizer --overwrite --vocab-size 2048 \
    --special "<|user|>" --special "<|assistant|>" --special "<|end|>"

echo "== 2. Pretraining, and how its checkpoints compare"
nightrun train "$recipe/base.yaml" ${OVERRIDES-}
nightrun eval $out/base@all $data/statements.jsonl --text $data/prose-held-out.jsonl

echo "== 3. Chat tuning"
nightrun train "$recipe/chat.yaml" ${OVERRIDES-}

echo "== 4. Preference tuning"
nightrun train "$recipe/dpo.yaml" ${OVERRIDES-}

echo "== 5. The three models, on questions that none of them was tuned on"
nightrun eval $out/base $out/chat $out/dpo $data/questions.jsonl --chat-template

echo "== 6. A file for llama.cpp, and a first conversation"
nightrun export $out/dpo $out/chat.gguf
for question in "What is the capital of Peru?" "What is 38 plus 47?" "What is the capital of Atlantis?"; do
    echo "> $question"
    echo "$question" | nightrun chat $out/dpo --temperature 0
done
