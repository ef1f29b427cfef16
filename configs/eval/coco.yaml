# Retrieval on the Karpathy test split of COCO: 5,000 pictures with five captions each.
# The pictures are in val2014/, beside the split file or under --image_root.
source: dataset_coco.json
split: test
images: 5000
