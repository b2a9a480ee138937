def score(reply, row):
    return len(reply) * float(row["price"])
