# Retrieval on the Karpathy test split of Flickr30K: 1,000 pictures with five captions each.
# The pictures are in flickr30k-images/, beside the split file, or in --image_root.
source: dataset_flickr30k.json
split: test
images: 1000
